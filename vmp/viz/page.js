"use strict";

const byId = (id) => document.getElementById(id);
const replay = JSON.parse(byId("replay").textContent);
const graph = byId("graph");
const slider = byId("step");
let timer = null;

function unmark(...marks) {
  for (const mark of marks) graph.querySelectorAll("." + mark).forEach((part) => part.classList.remove(mark));
}

function select(node) {
  unmark("selected");
  byId("n" + node).classList.add("selected");
  for (const panel of byId("belief").children) panel.hidden = panel.id !== "panel" + node;
  const plot = document.querySelector(`#plot${node} svg`);
  if (plot) document.querySelector(`#panel${node} .plot`).replaceChildren(plot.cloneNode(true));
}

function show() {
  const step = Number(slider.value);
  const count = replay.steps.length.toLocaleString("en");
  unmark("updated", "sending", "message", "input");
  graph.classList.toggle("replaying", step > 0);
  if (step === 0) {
    byId("status").textContent = replay.steps.length
      ? `Move the slider to replay ${replay.complete ? "the" : "the first"} ${count} updates.`
      : "This fit has no record of a schedule.";
    return;
  }
  const [number, sweep, elements] = replay.steps[step - 1];
  const block = replay.blocks[number];
  const mark = (prefix, numbers, name) => numbers.forEach((i) => byId(prefix + i).classList.add(name));
  mark("n", block.nodes, "updated");
  mark("n", block.factors, "sending");
  mark("e", block.messages, "message");
  mark("e", block.inputs, "input");
  const elbo = replay.elbo[sweep - 1];
  byId("status").textContent =
    `Update ${step.toLocaleString("en")} of ${count}, in sweep ${sweep}: ${block.name} ` +
    `(${elements.toLocaleString("en")} element${elements === 1 ? "" : "s"}) ` +
    `read ${block.factors.slice(0, 6).map((i) => replay.names[i]).join(", ")}${block.factors.length > 6 ? ", …" : "."}` +
    (elbo === undefined ? "" : ` ELBO after the sweep: ${elbo}.`);
}

function pause() {
  clearInterval(timer);
  timer = null;
  byId("play").textContent = "Play";
}

function advance() {
  slider.value = (Number(slider.value) % replay.steps.length) + 1;
  show();
  if (slider.value === slider.max) pause();
}

function play() {
  byId("play").textContent = "Pause";
  timer = setInterval(advance, 700);
  advance();
}

replay.names.forEach((name, node) => {
  const shape = byId("n" + node);
  shape.setAttribute("role", "button");
  shape.setAttribute("tabindex", "0");
  shape.setAttribute("aria-label", name);
  for (const part of [shape, byId("t" + node)]) part?.addEventListener("click", () => select(node));
  shape.addEventListener("keydown", (event) => event.key === "Enter" && select(node));
});
const drawing = graph.querySelector("svg");
drawing.style.minWidth = 0.7 * drawing.width.baseVal.value + "px"; // any smaller is unreadable, so it scrolls
slider.max = replay.steps.length;
slider.disabled = byId("play").disabled = replay.steps.length === 0;
slider.addEventListener("input", () => {
  pause();
  show();
});
byId("play").addEventListener("click", () => (timer === null ? play() : pause()));
show();
