/** Colours and values by one measure, as dotgrad/page/shading.py stores them. */
export function shadingsOf(measure, place) {
  const [top, ...steps] = place.trail;
  let instance = measure.instances[measure.tops[top.number ? 1 : 0]];
  for (const { box, index } of steps) instance = measure.instances[instance.inside[box][index]];
  const shading = (number) => {
    const [low, high, text] = measure.shadings[number] ?? [];
    return text ? { low, high, text } : null;
  };
  return { whole: shading(instance.whole), boxes: instance.boxes.map(shading) };
}
