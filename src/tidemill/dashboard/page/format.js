// Numbers and names as text.

export function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "none";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(1).replace(".0e", "e");
  return (value || 0).toLocaleString("en", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

export const reward = (value) => number(value, 4);

export const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`;

export const whole = (value) => value.toLocaleString("en");

export const count = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const taskName = ({ source, row }) => `${source} row ${row}`.trim();
