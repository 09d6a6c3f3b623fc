// One settlement: its state, the advice for its caller, its fields, its timeline and its attempts.

import { createButton, h, render } from "./dom.js";
import {
  abbreviateHex, createCode, createPill, escapeInvisible, formatCount, formatDateTime, formatDuration, formatFill,
  formatName, formatTime, formatUnits, getColorClass,
} from "./format.js";
import { getAdvice, isOpen, describeState } from "./descriptions.js";
import { buildLink } from "./route.js";

const CANCEL_ACTIONS = { cancel_requested: "cancel", release_accepted: "release" };
const EVENT_NAMES = { acknowledged: "marked as booked" };

const buildFieldList = (pairs) =>
  h("dl", {}, Object.entries(pairs).map(([name, value]) =>
    value ? [h("dt", { "data-key": name }, name), h("dd", { "data-key": name }, value)] : null));

const buildLines = (items, formatItem) => items?.length && items.map((item) => h("div", {}, formatItem(item)));
const formatAttribution = (event) => `${event.operator ? `by ${event.operator} ` : ""}at ${formatDateTime(event.at)}`;

// `resolveResult` is from the last "Resolve now". It is omitted once the state or the hash has changed.
export function renderRecord(id, record, resolveResult, { operator, coin }) {
  const header = h("header", { "data-key": id },
    h("h2", {}, createCode(id)), record && createPill(record.state), record?.final && createPill("final"),
    createButton("close", "Close"));
  if (!record) return render("record", header, h("p", { class: "empty" }, "No settlement has this id."));
  const cancelEvent = record.history.findLast((event) => event.type in CANCEL_ACTIONS);
  const observed = resolveResult?.resolution?.settlements.find((settlement) => settlement.id === record.id) ?? record;
  const buildActionButton = (name, label, colorClass, isDisabled) =>
    createButton(name, label, { class: colorClass, disabled: !operator || isDisabled });
  render("record",
    header,
    h("p", { class: `notice ${getColorClass(record.state)}` }, h("span", {}, `${describeState(record)} ${getAdvice(record)}`)),
    cancelEvent && buildCancelNotice(cancelEvent, record),
    h("div", { class: "buttons", "data-key": `buttons of ${id}` },
      buildActionButton("resolve", "Resolve now", "primary", false),
      isOpen(record) && [buildActionButton("cancel", "Cancel", null, Boolean(cancelEvent)), buildActionButton("release", "Release", "danger", false)],
      record.unclaimed && buildActionButton("acknowledge", "Mark as booked", null, false),
      !operator && createButton("signIn", "Sign in as an operator to act", { class: "quiet" })),
    resolveResult && observed.state === record.state && observed.tx_hash === record.tx_hash &&
      buildEvidence(resolveResult, record),
    buildFieldList({
      Market: record.market && escapeInvisible(record.market),
      Fills: buildLines(record.fills, (fill) => `${formatFill(fill)}, account ${fill.filled_account}`),
      "Taker order": createCode(record.taker_order_id),
      "Maker order": createCode(record.maker_order_id),
      Contract: record.to && [record.contract && `${escapeInvisible(record.contract)} `, createCode(record.to)],
      Module: createCode(record.module),
      Function: createCode(record.function),
      Value: record.value && record.value !== "0" && `${formatUnits(record.value)} ${coin}`,
      "Depends on": buildLines(record.depends_on, (parent) => h("a", { href: buildLink({ id: parent }) }, createCode(parent))),
      Transaction: createCode(record.tx_hash),
      Block: record.block_number && formatCount(+record.block_number),
      Fee: record.fee_wei != null && `${formatUnits(String(record.fee_wei))} ${coin} for ${formatCount(+record.gas_used)} gas`,
      "Nonce taken by": createCode(record.replaced_by),
      Reason: record.reason && formatName(record.reason),
      Detail: record.detail && escapeInvisible(record.detail),
      "Revert data": record.revert?.data !== "0x" && createCode(record.revert?.data),
      Logs: buildLines(record.logs, buildLog),
      Admitted: formatDateTime(record.created_at),
    }),
    h("h3", {}, "Timeline"),
    h("ol", { class: "timeline" }, record.history.map((event) => buildTimelineItem(event, record.created_at))),
    record.attempts.length > 0 && [h("h3", {}, "Attempts"), h("ul", { class: "rows" }, record.attempts.map(buildAttempt))]);
}

function buildCancelNotice(event, record) {
  const text = isOpen(record)
    ? `A ${CANCEL_ACTIONS[event.type]} was accepted ${formatAttribution(event)}. It races the transaction, which may still mine first.`
    : record.state === "success" && `The ${CANCEL_ACTIONS[event.type]} came too late: the transaction mined first.`;
  return text && h("p", { class: "notice warn", role: "status", "data-key": "stop" }, h("span", {}, text));
}

function buildLog({ address, name, args, topics }) {
  const values = Object.entries(args ?? {})
    .map(([key, value]) => `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  return [createCode(name ? `${name}(${values.join(", ")})` : `unknown event ${topics[0] ?? ""}`), h("small", {}, ` from ${abbreviateHex(address)}`)];
}

function buildTimelineItem(event, createdAt) {
  const isNote = ["final", "acknowledged"].includes(event.type);
  const notes = [
    event.corrects && `It was reported as ${event.corrects}, and has ended as ${event.state}`,
    (event.operator || event.type === "acknowledged") && `Done ${formatAttribution(event)}`,
    event.reference,
    !isNote && event.detail && escapeInvisible(event.detail),
    !isNote && event.block_number && `Block ${formatCount(+event.block_number)}`,
    ["pending", "replaced"].includes(event.type) && createCode(event.tx_hash),
  ];
  return h("li", { class: getColorClass(event.type) },
    h("div", {},
      h("b", {}, EVENT_NAMES[event.type] ?? formatName(event.type)),
      h("time", { title: formatDateTime(event.at) }, `+${formatDuration(event.at - createdAt)}`)),
    notes.filter(Boolean).map((note) => h("small", {}, note)));
}

const buildAttempt = ({ tx_hash, kind, sender, nonce, max_fee_wei }) =>
  h("li", {},
    h("div", {}, createCode(tx_hash), createPill(kind, kind === "cancel" ? "warn" : "plain")),
    h("small", {}, h("span", {}, `Nonce ${nonce} of `, createCode(sender)), `Up to ${formatUnits(max_fee_wei, 9, 4)} gwei`));

function buildEvidence({ at, note, resolution }, record) {
  // A receipt's status is the transaction's. It is not the settlement's for a cancel, or in a batch.
  const describeReceipt = ({ tx_hash, succeeded, block_number, canonical, deep }) => [
    record.attempts.find((attempt) => attempt.tx_hash === tx_hash)?.kind === "cancel" ? "Our cancel" : "The transaction",
    ` mined${succeeded ? "" : " and reverted"} in block ${formatCount(block_number)}`,
    !canonical && ", off the canonical chain", !deep && ", not confirmed yet"];
  const observed = resolution?.evidence;
  return h("div", { class: "card evidence", role: "status" }, note ?? buildFieldList({
    "Looked at": `${formatTime(at)} UTC`,
    Verdict: resolution.verdict,
    Done: resolution.action,
    Nonce: observed && `${observed.nonce} is ${observed.nonce_used ? "used" : "unused"} at block ${formatCount(observed.head)}`,
    "Used by": createCode(observed?.nonce_user),
    Receipts: observed && (buildLines(observed.receipts, describeReceipt) || "none"),
  }));
}
