// Where the script starts. dotgrad/writers/html/script.py links the modules into one script.

import { keepingLinkTarget } from "./host.js";
import { Report } from "./report.js";
import { followHostTheme } from "./theme.js";

/** HTML that a script inserts, as a notebook does, gets no shadow root by itself. */
function rootOf(host) {
  const template = host.querySelector(":scope > template");
  if (template && !host.shadowRoot) host.attachShadow({ mode: "open" }).append(template.content);
  return (host.shadowRoot ?? host).querySelector(".report");
}

function unpacked(base64) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length).map((_, index) => letters.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

async function startReport(host) {
  const root = rootOf(host);
  if (!root) return;
  // The same graph may be in a document twice.
  const twins = document.querySelectorAll(`[data-started^="${root.dataset.id}"]`).length;
  host.dataset.started = root.dataset.id + (twins ? `.${twins + 1}` : "");
  if (host.shadowRoot && !root.dataset.theme) followHostTheme(root, host);
  const data = await unpacked(root.querySelector(".data").textContent);
  keepingLinkTarget(() => new Report(root, data, host.dataset.started));
}

// Fragments of different releases may share a document, so a script starts only its own kind.
for (const host of document.querySelectorAll("[data-dotgrad]:not([data-started])")) {
  if (host.dataset.dotgrad === SCRIPT_ID) startReport(host);
}
