// All that a report shows follows from its address, such as `#open=5.2&select=5.2:3`. Controls only
// change the address. Counts that a person may edit start at 1.
//
//   report, graph                  which report of the document, and which of its pages
//   open, select, node, module,    what the picture shows; see scene.js
//   item, find, color
//   sort                           see tables.js
//   theme                          light or dark, once the reader has chosen
//   view, scroll, width, focus     where the reader was; see position.js

function parsed(text) {
  return Object.fromEntries(new URLSearchParams(text));
}

export function spelled(fields) {
  const known = Object.entries(fields).filter(([, value]) => value || value === 0);
  const encoded = (value) => encodeURIComponent(value).replace(/%2C|%3A/g, decodeURIComponent);
  return known.map(([name, value]) => `${name}=${encoded(value)}`).join("&");
}

/**
 * A report on a page of its own keeps its address in the browser's. An embedded one, which has a
 * `name`, follows the links that name it, and leaves the history to its host.
 */
export class Address {
  fields = {};

  constructor(name, onArrival) {
    this.name = name;
    this.isLinked = this.#read();
    addEventListener("popstate", () => this.#read() && onArrival());
    if (!name) history.scrollRestoration = "manual";
  }

  get link() {
    const fields = spelled({ report: this.name, ...this.fields });
    return location.href.split("#")[0] + (fields && `#${fields}`);
  }

  /** A jump gets an entry of its own in the history. */
  write(fields, isJump = false) {
    this.fields = parsed(spelled(fields));
    if (this.name || this.link === location.href) return;
    try {
      history[isJump ? "pushState" : "replaceState"](null, "", this.link);
    } catch {
      // A browser refuses in a sandboxed frame, or while a key is held down. `link` still holds.
    }
  }

  #read() {
    const { report, ...fields } = parsed(location.hash.slice(1));
    const isOurs = !this.name || report === this.name;
    if (isOurs) this.fields = fields;
    return isOurs;
  }
}
