const MARGIN = 20;
const LARGEST = 4;
const NATURAL = 1.1;
const READABLE = 0.74;
// Panning always leaves this many pixels of the picture in view.
const IN_SIGHT = 60;

/** Which part of the picture the canvas shows: a point `p` is at `p * scale + (x, y)`. */
export class Viewport {
  x = 0;
  y = 0;
  scale = 1;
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
    this.#frameWith(true, () => {
      const { bounds } = this.picture;
      return this.#placed(bounds, Math.min(this.#fitting(bounds).whole, NATURAL));
    });
  }

  /** Show the first of the `wanted` areas that can be read, and at any rate the `essential` one. */
  frame(wanted, essential, glide) {
    this.#frameWith(glide, () => {
      const area = wanted.find((each) => this.#fitting(each).across >= READABLE) ?? wanted.at(-1);
      const { whole, across } = this.#fitting(area);
      const scale =
        whole >= READABLE
          ? Math.min(whole, NATURAL)
          : Math.min(across, this.height < 560 ? 0.84 : 0.92);
      const [x, y, chosen] = this.#placed(area, Math.max(scale, READABLE * 0.7));
      // With more to the right, start at the left edge, so that some of it shows.
      const hasMore = area.x + area.width < this.picture.bounds.width;
      return this.#showing(essential, hasMore ? MARGIN / 2 : x, y, chosen);
    });
  }

  /** Pan no more than it takes to see an area. */
  reveal(area) {
    const [x, y] = this.#showing(area, this.x, this.y, this.scale);
    this.pan(x - this.x, y - this.y, true);
  }

  #frameWith(glide, view) {
    this.#framing = (gliding) => this.width && this.#move(...view(), gliding);
    this.#framing(glide);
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
    svg.classList.toggle("gliding", glide);
    svg.style.transform = `translate(${this.x}px, ${this.y}px) scale(${scale})`;
  }
}
