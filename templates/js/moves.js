// Where clicks and keys lead from the scene in view.

/** Show a place beside those around it, and select its box in the one before. */
export function open(page, place) {
  page.moveTo(place, place.spot);
}

/** What a click on a box does, or one beside the boxes. */
export function press(page, spot) {
  const { place } = page.scene;
  const inside = spot?.place.child(spot.box);
  if (inside && !place.through(spot)) open(page, inside);
  else page.moveTo(place, spot, spot !== null);
}

export function enter(page) {
  const { place, selected } = page.scene;
  const inside = place.through(selected) ?? selected?.place.child(selected.box);
  if (inside) page.moveTo(inside, inside.boxes.length ? { place: inside, box: 0 } : null);
}

export function back(page) {
  const { parent, spot } = page.scene.place;
  if (parent) page.moveTo(parent, spot);
}

/** The open instance of the selected run, or else of the innermost one. */
export function steppable({ place, selected }) {
  const runs = place.trail.filter(({ repeats }) => repeats > 1);
  const chosen = place.through(selected);
  return runs.includes(chosen) ? chosen : runs.at(-1);
}

/** Go to another instance of that run, and to the same place and box within it. */
export function goToInstance(page, index) {
  const run = steppable(page.scene);
  const sibling = run?.parent.child(run.box, Math.min(Math.max(index, 0), run.repeats - 1));
  if (!sibling || sibling.key === run.key) return;
  const moved = (place) =>
    place.trail.some(({ key }) => key === run.key)
      ? sibling.along(place.path.slice(run.path.length + 1))
      : place;
  let { selected } = page.scene;
  if (selected) {
    const { place, box, node } = selected;
    const position = place.nodes(box).indexOf(node);
    const there = moved(place);
    const isAlike = there.boxes.length === place.boxes.length;
    selected = isAlike ? { place: there, box, node: there.nodes(box)[position] } : null;
  }
  page.moveTo(moved(page.scene.place), selected);
}

export function stepItem(page, step) {
  const count = page.items.length;
  const from = page.scene.item ?? (step > 0 ? -1 : 0);
  if (count) page.choose({ item: ((from + step + count) % count) + 1 });
}
