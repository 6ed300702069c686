// What an embedded report does for the page around it.

/** Open the tabs and the folded sections that hide `host`. */
export function reveal(host) {
  for (let part = host; part; part = part.parentElement) {
    if (part.matches("details")) part.open = true;
    else if (part.matches(".tabbed-block")) {
      // Material for MkDocs has one radio button for each block.
      const index = [...part.parentElement.children].indexOf(part);
      part.closest(".tabbed-set").querySelectorAll(":scope > input")[index]?.click();
    } else if (part.matches(".sd-tab-content")) part.previousElementSibling?.click();
    else if (part.matches("[role=tabpanel][hidden]")) {
      document.getElementById(part.getAttribute("aria-labelledby"))?.click();
    }
  }
}

/** A report changes height when it goes live, which would move the heading that a link led to. */
export function keepingLinkTarget(goLive) {
  const target = document.querySelector(":target");
  const top = target?.getBoundingClientRect().top;
  // After a reload, or Back, the reader may be far from the target.
  const isArriving = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  goLive();
  if (target && (isArriving || (top > -1 && top < innerHeight))) {
    target.scrollIntoView({ behavior: "instant" });
  }
}
