// Numbers as dotgrad/wording.py spells them.

export function thousands(count) {
  return count.toLocaleString("en-US");
}

export function counted(count, noun) {
  return `${thousands(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function scientific(value) {
  if (value === Infinity) return "not finite";
  return value ? value.toExponential(2).replace(/[+-](?=\d$)/, "$&0") : "0";
}

export function joined(...parts) {
  return parts.filter(Boolean).join(" · ");
}
