// A link to a place, such as `#open=5.2&select=5.2:3`. Counts that a person may edit start at 1.

/** What a page shows, as the fields of a link. */
export function addressOf(page) {
  const { place, selected, item, colorBy, root } = page;
  const isApart = selected && !selected.place.parent && selected.place.key !== root.key;
  return {
    open: place.path,
    select: selected && !isApart && `${selected.place.path}:${selected.box}`,
    node: selected?.node ?? (isApart ? selected.place.nodes(selected.box)[0] : null),
    item: item === null ? null : item + 1,
    color: Object.keys(page.data.measures).length > 0 && colorBy !== page.firstColorBy && colorBy,
  };
}

export function spelledAddress(fields) {
  const known = Object.entries(fields).filter(([, value]) => value || value === 0);
  return known.map(([name, value]) => `${name}=${value}`).join("&");
}

/** Go where a link says. Invalid fields are ignored. */
export function followAddress(page, fields) {
  page.colorBy = fields.get("color") ?? page.firstColorBy;
  const place = page.root.along(fields.get("open"));
  const number = (name) => Number.parseInt(fields.get(name), 10);
  const node = number("node") >= 0 && number("node") < page.graph.size ? number("node") : undefined;
  page.open(place, null);
  page.mark([]);
  page.showItem(number("item") - 1);
  const [path, box] = fields.get("select")?.split(":") ?? [];
  if (path === undefined) {
    if (node !== undefined) page.showNode(node);
    return;
  }
  page.open(place, null);
  const home = page.root.along(path);
  if (page.picture.panelOf(home) && home.boxes[Number(box)]) {
    page.open(place, { place: home, box: Number(box), node });
  }
}
