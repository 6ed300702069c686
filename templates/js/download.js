import { element, svgElement } from "./dom.js";

const BORDER = 16;
const PAINT = [
  "fill",
  "stroke",
  "stroke-width",
  "stroke-opacity",
  "stroke-dasharray",
  "stroke-linejoin",
];
const TYPE = ["font-size", "font-weight", "font-style", "text-anchor", "paint-order"];
const KEY_LINE = 18;
const RAMP_WIDTH = 120;
const LETTER_WIDTH = 5.6;

/** Save what the picture shows, with its legend, as an SVG file that needs no stylesheet. */
export function downloadPicture(page, name) {
  const { svg, bounds } = page.picture;
  const copy = svg.cloneNode(true);
  const copies = copy.querySelectorAll("*");
  for (const [index, original] of svg.querySelectorAll("*").entries()) {
    const style = getComputedStyle(original);
    const properties = { g: [], title: [], text: [...PAINT, ...TYPE] }[original.tagName] ?? PAINT;
    for (const each of properties) copies[index].setAttribute(each, style.getPropertyValue(each));
    copies[index].removeAttribute("style");
  }
  for (const ring of copy.querySelectorAll('.ring[fill="none"][stroke="none"]')) ring.remove();
  const width = Math.max(bounds.width, 360) + 2 * BORDER;
  const key = [...legendOf(page), ...notesOf(page, width - 2 * BORDER)].map((parts, row) =>
    svgElement(
      "g",
      { transform: `translate(0 ${bounds.height + BORDER + row * KEY_LINE})`, "font-size": 11 },
      ...parts,
    ),
  );
  const height = bounds.height + key.length * KEY_LINE + 3 * BORDER;
  const { backgroundColor, color } = getComputedStyle(svg.closest(".report"));
  const file = svgElement(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}`, fill: color },
    svgElement("rect", { width, height, fill: backgroundColor }),
    svgElement("g", { transform: `translate(${BORDER} ${BORDER})` }, ...copy.children, ...key),
  );
  file.setAttribute("font-family", getComputedStyle(svg).fontFamily);
  const text = new XMLSerializer().serializeToString(file);
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  element("a", { href, download: `${name.replace(/[^\p{L}\p{N}._-]+/gu, "-")}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function legendOf({ section }) {
  return [...section.querySelectorAll("[data-key]:not([hidden]) li")].map((item) => {
    if (item.querySelector(".ramp")) return rampOf(item);
    const swatch = item.querySelector(".swatch");
    const { backgroundColor: fill, borderTopColor: stroke } = getComputedStyle(swatch ?? item);
    return [
      swatch && svgElement("rect", { width: 12, height: 12, rx: 4, fill, stroke }),
      svgElement("text", { x: swatch ? 18 : 0, y: 10 }, item.textContent.trim()),
    ];
  });
}

/** The colours of a measure, between the words for its two ends. */
function rampOf(item) {
  const [low, ramp, high] = item.childNodes;
  const colours = getComputedStyle(ramp).backgroundImage.match(/rgb\(.*?\)/g);
  const stops = colours.map((colour, at) =>
    svgElement("stop", { offset: at / (colours.length - 1), "stop-color": colour }),
  );
  const x = Math.ceil((low.textContent.length + 2) * LETTER_WIDTH);
  return [
    svgElement("linearGradient", { id: "ramp" }, ...stops),
    svgElement("text", { y: 10 }, low.textContent),
    svgElement("rect", { x, y: 1, width: RAMP_WIDTH, height: 10, rx: 3, fill: "url(#ramp)" }),
    svgElement("text", { x: x + RAMP_WIDTH + 6, y: 10 }, high.textContent),
  ];
}

/** What is guessed or left out stays with the picture. */
function notesOf({ section }, width) {
  const line = new RegExp(`\\S.{0,${Math.floor(width / LETTER_WIDTH)}}(?=\\s|$)|\\S+`, "g");
  return [...section.querySelectorAll("[data-notes] li")]
    .flatMap((note) => note.textContent.match(line) ?? [])
    .map((text) => [svgElement("text", { y: 10 }, text)]);
}
