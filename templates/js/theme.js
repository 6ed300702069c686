const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export function otherTheme(report) {
  const isDark = report.dataset.theme ? report.dataset.theme === "dark" : prefersDark.matches;
  return isDark ? "light" : "dark";
}

/** Sites switch themes in their own ways, so an embedded report follows the colour behind it. */
export function followHostTheme(report, host) {
  let last;
  const update = () => {
    const theme = themeBehind(host);
    if (theme === last) return;
    last = theme;
    if (theme) report.dataset.theme = theme;
    else delete report.dataset.theme;
  };
  const observer = new MutationObserver(update);
  for (const each of [document.documentElement, document.body]) {
    observer.observe(each, { attributes: true });
    each.addEventListener("transitionend", update);
  }
  prefersDark.addEventListener("change", update);
  update();
}

/** Null where the page paints no background. */
function themeBehind(host) {
  // A canvas turns any way of writing a colour into red, green, blue and alpha.
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  for (let each = host.parentElement; each; each = each.parentElement) {
    pixel.fillStyle = getComputedStyle(each).backgroundColor;
    pixel.fillRect(0, 0, 1, 1);
    const [red, green, blue, alpha] = pixel.getImageData(0, 0, 1, 1).data;
    if (alpha > 127) return 0.3 * red + 0.6 * green + 0.1 * blue < 128 ? "dark" : "light";
  }
  return null;
}
