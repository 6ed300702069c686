import { union } from "./picture.js";

const MARGIN = 12;
const SMALLEST = 0.001;
const LARGEST = 4;
const NATURAL = 1.1;
// The smallest type is 11 pixels at full size, and 9 at this scale.
const READABLE = 0.82;
// To see more at once is worth slightly smaller type, but not on a phone.
const READABLE_IF_WIDE = 0.72;
const WIDE = 600;
// Panning always leaves this many pixels of the picture in view.
const IN_SIGHT = 60;

/** Which part of the picture the canvas shows: a point `p` is at `p * scale + (x, y)`. */
export class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  /** The next scene is to be framed, whatever is in view now. */
  isStale = true;
  #framing = null;

  constructor(canvas, picture) {
    Object.assign(this, { canvas, picture });
    // Until the reader moves the view, it follows the size of the canvas.
    new ResizeObserver(() => this.#framing?.(false)).observe(canvas);
  }

  get width() {
    return this.canvas.clientWidth;
  }

  get height() {
    return this.canvas.clientHeight;
  }

  /** The point in the middle and the scale; null for as long as the view is the automatic one. */
  get view() {
    if (this.#framing) return null;
    const middle = [this.width / 2 - this.x, this.height / 2 - this.y];
    return [
      ...middle.map((each) => Math.round(each / this.scale)),
      Number(this.scale.toPrecision(4)),
    ];
  }

  set view([x, y, wanted]) {
    const scale = Math.min(Math.max(wanted, SMALLEST), LARGEST);
    this.#framing = null;
    this.#move(this.width / 2 - x * scale, this.height / 2 - y * scale, scale, false);
  }

  reframe() {
    this.isStale = true;
  }

  pan(dx, dy, glide = false) {
    this.#framing = null;
    this.#move(this.x + dx, this.y + dy, this.scale, glide);
  }

  /** Whether any of the picture is out of sight in the direction of a scroll. */
  canScroll(dx, dy) {
    const { width, height } = this.picture.bounds;
    const [step, start, size, room] =
      Math.abs(dx) > Math.abs(dy)
        ? [dx, this.x, width, this.width]
        : [dy, this.y, height, this.height];
    return step > 0 ? start + size * this.scale > room - MARGIN + 1 : start < MARGIN - 1;
  }

  zoom(factor, [x, y] = [this.width / 2, this.height / 2], glide = false) {
    const smallest = Math.min(this.#fitting(this.picture.bounds).whole, 1) / 2;
    const scale = Math.min(Math.max(this.scale * factor, smallest), LARGEST);
    const ratio = scale / this.scale;
    this.#framing = null;
    this.#move(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale, glide);
  }

  fit() {
    const { bounds } = this.picture;
    this.#framing = null;
    this.#move(...this.#placed(bounds, Math.min(this.#fitting(bounds).whole, NATURAL)), true);
  }

  /** Show the first `wanted` row of panels that can be read, then each of its `essential` areas. */
  frame(wanted, essential) {
    this.#framing = (glide) => this.width && this.#move(...this.#framed(wanted, essential), glide);
    this.#framing(!this.isStale);
    this.isStale = false;
  }

  /** Pan no more than it takes to see an area, if any, and stay there. */
  reveal(area) {
    const [x, y] = area ? this.#showing(area, this.x, this.y, this.scale) : [this.x, this.y];
    this.pan(x - this.x, y - this.y, true);
  }

  #framed(wanted, essential) {
    const least = this.width > WIDE ? READABLE_IF_WIDE : READABLE;
    // Sideways, what is too long shows whole, as it can be followed by its shape and zoomed into.
    if (this.picture.isSideways) {
      const area = union(wanted[0]);
      return this.#placed(area, Math.min(this.#fitting(area).whole, NATURAL));
    }
    const fits = (panels) => this.#fitting(union(panels)).across >= least;
    const panels = wanted.find(fits) ?? wanted.at(-1);
    const area = union(panels);
    const { whole, across } = this.#fitting(area);
    const scale =
      whole >= least ? Math.min(whole, NATURAL) : Math.max(Math.min(across, READABLE), least);
    let [x, y] = this.#placed(area, scale);
    if (!fits(panels)) x = this.width / 2 - panels[0].axis * scale;
    // With more to the right, start at the left edge, so that some of it shows.
    else if (area.x + area.width < this.picture.bounds.width) x = MARGIN / 2;
    for (const each of essential(panels)) [x, y] = this.#showing(each, x, y, scale);
    return [x, y, scale];
  }

  #fitting({ width, height }) {
    const across = (this.width - 2 * MARGIN) / width;
    return { across, whole: Math.min(across, (this.height - 2 * MARGIN) / height) };
  }

  /** Centred; what is too tall starts at the top. */
  #placed(area, scale) {
    const x = (this.width - area.width * scale) / 2;
    const y = Math.max((this.height - area.height * scale) / 2, MARGIN);
    return [x - area.x * scale, y - area.y * scale, scale];
  }

  #showing(area, x, y, scale) {
    const along = (offset, start, size, room) => {
      const [near, length] = [offset + start * scale, size * scale];
      if (near >= 0 && near + length <= room - MARGIN) return offset;
      return offset - near + Math.max((room - length) / 2, MARGIN);
    };
    const across = area.width * scale > this.width ? x : along(x, area.x, area.width, this.width);
    return [across, along(y, area.y, area.height, this.height), scale];
  }

  #move(x, y, scale, glide) {
    const { bounds, svg } = this.picture;
    const within = (value, size, room) =>
      Math.min(Math.max(value, IN_SIGHT - size * scale), room - IN_SIGHT);
    this.x = within(x, bounds.width, this.width);
    this.y = within(y, bounds.height, this.height);
    this.scale = scale;
    this.canvas.dispatchEvent(new Event("viewchange"));
    svg.classList.toggle("gliding", glide);
    svg.style.transform = `translate(${this.x}px, ${this.y}px) scale(${scale})`;
  }
}
