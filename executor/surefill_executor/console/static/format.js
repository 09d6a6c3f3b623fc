import { h } from "./dom.js";

const COLOR_CLASSES = {
  success: "good", final: "good", acknowledged: "good", pending: "info", replaced: "info",
  uncertain: "warn", reorged: "warn", corrected: "warn", released: "warn",
  cancel_requested: "warn", release_accepted: "warn",
  reverted: "bad", dropped: "bad", rejected: "bad", held: "violet",
};

// Escapes control, direction and zero-width characters, with which two ids could look the same.
export const escapeInvisible = (text) => text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

export const createCode = (text) => text && h("code", {}, escapeInvisible(text));
export const getColorClass = (name) => COLOR_CLASSES[name] ?? "plain";
export const formatName = (name) => name.replaceAll("_", " ");
export const createPill = (name, colorClass = getColorClass(name)) =>
  h("span", { class: `pill ${colorClass}` }, formatName(name));
export const formatCount = (number) => number.toLocaleString("en-US", { maximumFractionDigits: number < 10 ? 1 : 0 });
export const formatTime = (at) => new Date(at * 1000).toISOString().slice(11, 19);
export const formatDateTime = (at) => `${new Date(at * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;
// Only for hashes and addresses. Ids often differ in the middle alone.
export const abbreviateHex = (text) => (text.length > 22 ? `${text.slice(0, 11)}…${text.slice(-8)}` : text);

export function formatDuration(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(0, seconds) * 1000)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

// Uses no floats, which would lose digits. Truncates to `precision` decimals, and never rounds up.
export function formatUnits(integer, decimals = 18, precision = decimals) {
  const digits = integer.replace("-", "").padStart(decimals + 1, "0");
  const whole = BigInt(digits.slice(0, -decimals)).toLocaleString("en-US");
  const fraction = digits.slice(-decimals).slice(0, precision).replace(/0+$/, "");
  return `${integer.startsWith("-") ? "-" : ""}${whole}${fraction && `.${fraction}`}`;
}

// A nonzero amount below `precision` is shown as "<0.0…1", never as "0".
export function formatWei(wei, precision) {
  const text = formatUnits(String(wei), 18, precision);
  return text === "0" && BigInt(wei) ? `<0.${"1".padStart(precision, "0")}` : text;
}

export const formatFill = (fill) => `${formatUnits(fill.amount_filled)} at ${formatUnits(fill.price)}`;

// Returns a one-line summary of the settlement's call.
export function describeSettlement({ kind, market, fills, contract, module, to, function: name, tx_hash }) {
  if (fills.length) return escapeInvisible(`${market} ${fills.length === 1 ? formatFill(fills[0]) : `${fills.length} fills`}`);
  if (!kind) return tx_hash ? "found on chain" : "cancelled before it was posted";
  return escapeInvisible(
    kind === "call" ? `${contract ?? abbreviateHex(to)}.${name}` : `action of module ${abbreviateHex(module)}`);
}
