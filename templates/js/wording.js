// Numbers as dotgrad/wording.py spells them.

export function thousands(count) {
  return count.toLocaleString("en-US");
}

export function counted(count, noun) {
  return `${thousands(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function rounded(count) {
  return count.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
}

export function byteSize(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 3);
  return power ? `${(count / 1000 ** power).toFixed(1)} ${" kMG"[power]}B` : `${count} B`;
}

export function scientific(value, digits = 1) {
  if (value === Infinity) return "not finite";
  return value ? value.toExponential(digits).replace(/[+-](?=\d$)/, "$&0") : "0";
}

export function joined(...parts) {
  return parts.filter(Boolean).join(" · ");
}
