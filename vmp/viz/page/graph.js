// Zoom and pan. The drawing is resized inside a box that scrolls, so touch and the arrow keys pan as they do anywhere.

const byId = (id) => document.getElementById(id);
const graph = byId("graph");
const drawing = graph.querySelector("svg");
const natural = { width: drawing.width.baseVal.value, height: drawing.height.baseVal.value };
let zoom = 1; // times the size at which all of it shows

function unmark(...marks) {
  for (const mark of marks) graph.querySelectorAll("." + mark).forEach((part) => part.classList.remove(mark));
}

// The point (x, y) of the screen stays where it is; by default the middle of the box.
function zoomTo(wanted, x, y) {
  const box = graph.getBoundingClientRect();
  const before = drawing.getBoundingClientRect();
  const room = Math.max(0.6 * innerHeight, innerHeight - 330);
  const whole = Math.min((box.width - 2) / natural.width, room / natural.height, 1.5);
  zoom = Math.min(Math.max(wanted, 1), 4 / whole);
  x ??= box.x + box.width / 2;
  y ??= box.y + box.height / 2;
  graph.style.maxHeight = room + 2 + "px";
  drawing.style.width = natural.width * whole * zoom + "px";
  drawing.style.height = natural.height * whole * zoom + "px";
  const after = drawing.getBoundingClientRect();
  graph.scrollBy(after.x + ((x - before.x) * after.width) / before.width - x, after.y + ((y - before.y) * after.height) / before.height - y);
  byId("zoom-out").disabled = zoom === 1;
}

const zoomKeys = { "+": () => zoomTo(zoom * 1.5), "=": () => zoomTo(zoom * 1.5), "-": () => zoomTo(zoom / 1.5), 0: () => zoomTo(1) };
for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-fit", 0]]) byId(id).addEventListener("click", zoomKeys[key]);
graph.addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || zoomKeys[event.key]?.());
graph.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad also sets ctrlKey; a plain wheel scrolls
    event.preventDefault();
    zoomTo(zoom * Math.exp(-Math.max(-40, Math.min(40, event.deltaY)) / 100), event.clientX, event.clientY);
  },
  { passive: false },
);

let grip = null;
graph.addEventListener("pointerdown", (event) => {
  const pans = event.pointerType === "mouse" && drawing.contains(event.target);
  grip = pans ? { x: event.clientX, y: event.clientY, left: graph.scrollLeft, top: graph.scrollTop } : null;
});
graph.addEventListener("pointermove", (event) => {
  if (!grip || event.buttons !== 1 || Math.hypot(event.clientX - grip.x, event.clientY - grip.y) < 5) return;
  graph.setPointerCapture(event.pointerId); // so that a drag which began on a node does not click it
  graph.scrollTo(grip.left + grip.x - event.clientX, grip.top + grip.y - event.clientY);
});
addEventListener("resize", () => zoomTo(zoom));
