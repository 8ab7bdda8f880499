// The replay of the schedule: what each update lit, read, moved and gained.

const replay = JSON.parse(byId("replay").textContent);
const slider = byId("step");
const GAINS = ["It gained", "It gained about", "Its belief moved by"]; // by the kind of figure
let timer = null;

// A step's bar, over eight powers of ten below the largest gain.
const largestGain = Math.max(...replay.steps.map((step) => step[3] ?? 0));
const barWidth = Math.min(0.8, replay.steps.length / 70);
function bar(step) {
  const share = Math.max(1 + Math.log10(replay.steps[step - 1][3] / Math.max(largestGain, 0.01)) / 8, 0.03) || 0;
  return `M${step - barWidth / 2} 1v${-share}h${barWidth}v${share}z`;
}

function describe(step) {
  const count = counted(replay.steps.length);
  if (step === 0) {
    const bars = largestGain > 0 ? " The bars are their gains, on a log scale." : "";
    return `Move the slider to replay ${replay.complete ? "the" : "the first"} ${count} updates.${bars}`;
  }
  const [number, sweep, elements, , gain, kind] = replay.steps[step - 1];
  const view = replay.views[number];
  const [objective, rise] = replay.sweeps[sweep - 1] ?? [];
  return [
    `Update ${counted(step)} of ${count}, in sweep ${sweep}:`,
    `${view.name} (${counted(elements)} element${elements === 1 ? "" : "s"}) ${view.action}.`,
    gain ? `${GAINS[kind]} ${gain} nats.` : "",
    objective ? `${replay.objective} after the sweep: ${objective}${rise ? `, a change of ${rise}` : ""}.` : "",
  ].join(" ");
}

function markPlots(step) {
  document.querySelectorAll(".cursor").forEach((line) => line.remove());
  byId("gains").lastChild.setAttribute("d", step ? bar(step) : "");
  if (!step) return;
  const sweep = replay.steps[step - 1][1];
  const first = replay.steps.findIndex((other) => other[1] === sweep);
  const count = replay.steps.filter((other) => other[1] === sweep).length;
  for (const plot of document.querySelectorAll("svg[data-follows]")) {
    const [low, high, left, right, top, bottom] = plot.dataset.frame.split(" ").map(Number);
    const at = plot.dataset.follows === "sweep" ? sweep : sweep - 0.5 + (step - first - 0.5) / count;
    if (at < low || at > high) continue;
    const line = plot.appendChild(document.createElementNS(plot.namespaceURI, "path"));
    line.setAttribute("class", "cursor");
    line.setAttribute("d", `M${left + ((at - low) / (high - low)) * (right - left)} ${top}V${bottom}`);
  }
}

function drawMap(map) {
  const figure = byId("moved");
  figure.style.visibility = map ? "" : "hidden"; // it keeps its place, so that the graph stands still
  if (!map) return;
  const canvas = figure.firstChild;
  const side = Math.ceil(300 / map.columns);
  canvas.width = side * map.columns;
  canvas.height = side * Math.ceil(map.count / map.columns);
  const pen = canvas.getContext("2d");
  const size = side - (side > 3);
  const paint = (cell) => pen.fillRect(side * (cell % map.columns), side * Math.floor(cell / map.columns), size, size);
  pen.fillStyle = "#8884";
  for (let cell = 0; cell < map.count; cell++) paint(cell);
  pen.fillStyle = "#d9660b";
  let cell = 0;
  for (const gap of map.gaps) paint((cell += gap));
  figure.lastChild.textContent = `${counted(map.moved)} of ${counted(map.of)} elements moved`;
}

function show(step) {
  const view = step ? replay.views[replay.steps[step - 1][0]] : null;
  slider.value = step;
  unmark("updated", "sending", "message", "input");
  graph.classList.toggle("replaying", step > 0);
  const mark = (prefix, numbers, name) => numbers?.forEach((i) => byId(prefix + i)?.classList.add(name));
  mark("n", view?.nodes, "updated");
  mark("n", view?.factors, "sending");
  mark("e", view?.messages, "message");
  mark("e", view?.inputs, "input");
  byId("status").textContent = describe(step);
  markPlots(step);
  const hidden = !step || !replay.views.some((other) => other.map);
  if (byId("moved").hidden !== hidden) {
    byId("moved").hidden = hidden;
    zoomTo(zoom);
  }
  drawMap(view?.map);
}

function pause() {
  clearInterval(timer);
  timer = null;
  byId("play").textContent = "Play";
}

function advance() {
  show((Number(slider.value) % replay.steps.length) + 1);
  if (slider.value === slider.max) pause();
}

function play() {
  byId("play").textContent = "Pause";
  timer = setInterval(advance, 700);
  advance();
}

slider.max = replay.steps.length;
for (const part of document.querySelectorAll("#controls, .replayed")) part.hidden = replay.steps.length === 0;
byId("gains").style.display = largestGain > 0 ? "" : "none";
byId("gains").setAttribute("viewBox", `${-barWidth / 2} 0 ${replay.steps.length + barWidth || 1} 1`);
byId("gains").firstChild.setAttribute("d", replay.steps.map((_, i) => bar(i + 1)).join(""));
slider.addEventListener("input", () => {
  pause();
  show(Number(slider.value));
});
byId("play").addEventListener("click", () => (timer === null ? play() : pause()));
