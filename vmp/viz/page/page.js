// Choosing a node, and finding the page as it was left.

const belief = byId("belief");
let selected = null;
let opener = null; // where the keyboard returns to when the panel closes

function select(node) {
  selected = node;
  unmark("selected");
  const panel = byId("panel" + node);
  for (const other of belief.children) other.hidden = other !== panel;
  belief.hidden = node === null;
  if (node !== null) {
    byId("n" + node).classList.add("selected");
    const plot = document.querySelector(`#plot${node} > svg`);
    if (plot) panel.querySelector(".plot").replaceChildren(plot.cloneNode(true));
    addPagers(panel);
  }
  belief.scrollTop = 0;
}

function choose(node, from) {
  select(node);
  opener = from;
  byId("n" + node).scrollIntoView({ block: "nearest", inline: "nearest" });
  byId("panel" + node).querySelector("h3").focus({ preventScroll: true });
  const top = belief.getBoundingClientRect().top;
  if (top < 0) scrollBy(0, top - 8);
  remember();
}

function dismiss() {
  if (selected === null) return;
  select(null);
  opener?.focus({ preventScroll: true });
  remember();
}

// The history keeps the state, since a browser restores a slider's value without telling the page.
function remember() {
  history.replaceState({ selected, step: Number(slider.value) }, "");
}

function restore() {
  select(history.state?.selected ?? null);
  show(Math.min(history.state?.step ?? 0, replay.steps.length));
}

replay.names.forEach((name, node) => {
  const shape = byId("n" + node);
  if (!shape) return;
  shape.setAttribute("role", "button");
  shape.setAttribute("tabindex", "0");
  shape.setAttribute("aria-label", name);
  for (const part of [shape, byId("t" + node)]) part?.addEventListener("click", () => choose(node, shape));
  shape.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    choose(node, shape);
  });
});
addEventListener("click", ({ target }) => {
  if (target.dataset?.node) choose(Number(target.dataset.node), target);
  else if (target.matches(".close, nav a")) dismiss();
});
addEventListener("keydown", (event) => event.key === "Escape" && !event.target.matches("[type=search]") && dismiss());
slider.addEventListener("change", remember);
byId("play").addEventListener("click", remember);
addEventListener("hashchange", remember);
addEventListener("pagehide", pause);
addEventListener("beforeunload", remember);
addEventListener("pageshow", restore);
document.querySelectorAll("#estimates, #checks, .figures").forEach(addPagers);
zoomTo(1);
