/** Colours and values by one measure, as dotgrad/page/shading.py stores them. */
export function shadingsOf(measure, place) {
  const [top, ...steps] = place.trail;
  // An instance is [whole, boxes, inside].
  let instance = measure.instances[measure.tops[top.number ? 1 : 0]];
  for (const { box, index } of steps) instance = measure.instances[instance[2][box][index]];
  const [whole, boxes] = instance;
  const shading = (number) => {
    const [low, high, text] = measure.shadings[number] ?? [];
    return text ? { low, high, text } : null;
  };
  return { whole: shading(whole), boxes: boxes.map(shading) };
}
