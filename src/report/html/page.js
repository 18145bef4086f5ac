
// Zooms the flame graph to the frame that was clicked, and out again on a second click.
const flame = document.getElementById("flame");
let zoomed = null;
flame?.addEventListener("click", ({ target }) => {
  zoomed = target === flame || target === zoomed ? null : target;
  flame.style.setProperty("--from", zoomed?.style.getPropertyValue("--x") ?? 0);
  flame.style.setProperty("--span", zoomed?.style.getPropertyValue("--w") ?? 1);
});
