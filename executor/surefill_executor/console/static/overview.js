// Renders `/v1/status`: the chain, notices, the tiles, keys and nodes.

import { h, render } from "./dom.js";
import { createCode, formatWei, formatCount, formatDuration, createPill, abbreviateHex } from "./format.js";
import { describeNodeFailure } from "./descriptions.js";

const RATE_WINDOW_S = 10;
const AGE_WARNING_S = 300;

export const createNotice = (colorClass, title, ...text) =>
  h("p", { class: `notice ${colorClass}` }, h("strong", {}, title), h("span", {}, text));

export function buildNotices(status) {
  return [
    status.paused_by != null &&
      createNotice("warn", "Paused", `by ${status.paused_by}. Nothing new is signed; what is already signed can still mine.`),
    status.dry_run && createNotice("info", "Dry run", "Settlements are simulated, and nothing is sent."),
    status.history_unread && createNotice("warn", "Reading history",
      "Nothing is signed until the keys' past transactions have been read from the chain, and their opening no-ops are confirmed.",
      status.reading_history.map(({ key, nonces_read, nonces_total }) =>
        ` ${abbreviateHex(key)}: ${formatCount(nonces_read)} of ${formatCount(nonces_total)} nonces found.`)),
    status.alerts.map((alert) => createNotice("bad", alert.name, createCode(alert.subject), " ",
      alert.name === "node_down" ? describeNodeFailure(alert.cause) : alert.cause)),
  ];
}

export function renderOverview(status, activity) {
  const buildChip = (name, value) => h("span", {}, name, " ", h("b", {}, value));
  render("chain",
    buildChip("Chain", status.chain_id),
    buildChip("Block", status.head == null ? "unknown" : formatCount(status.head)),
    buildChip("Finalized", formatCount(status.finalized)),
    buildChip("Depth", status.confirmations),
    buildChip("Sending", status.batcher ? "batched" : "direct"));
  render("tiles", buildTiles(status, activity));
  render("keys", status.keys.map((key) => buildKeyRow(key, status, activity.coin)));
  render("nodes", status.nodes.map(buildNodeRow));
}

function buildTiles(status, { now, seconds, last_minute, coin }) {
  const buildTile = (name, value, note, colorClass = "") =>
    h("div", { class: "card tile" }, h("h2", {}, name), h("b", { class: colorClass }, value), h("small", {}, note));
  const recent = seconds.filter((second) => second.at >= Math.floor(now) - RATE_WINDOW_S);
  const rate = recent.reduce((sum, second) => sum + second.settled, 0) / RATE_WINDOW_S;
  const { queued, held, pending, uncertain } = status.open, open = queued + held + pending + uncertain;
  return [
    buildTile("Settled a second", formatCount(rate), `over the last ${RATE_WINDOW_S} s`),
    last_minute.settled
      ? buildTile("Median time to settle", formatDuration(last_minute.median_s), `99% within ${formatDuration(last_minute.p99_s)}, over the last minute`)
      : buildTile("Median time to settle", "–", "nothing settled in the last minute"),
    buildTile(`Gas fees, ${coin}`, formatWei(last_minute.fee_wei, 6), "over the last minute, with cancels and reverts"),
    buildTile("Open", formatCount(open), `${formatCount(queued)} queued · ${formatCount(held)} held · ${formatCount(pending)} pending`),
    buildTile("Oldest open", open ? formatDuration(status.oldest_open_s) : "–", open ? "since it was admitted" : "nothing is open",
      status.oldest_open_s > AGE_WARNING_S && "warn"),
    buildTile("Uncertain", formatCount(uncertain), `${formatCount(status.unclaimed)} settled and unclaimed`, uncertain ? "warn" : "good"),
  ];
}

const buildRow = (name, badge, details) => h("li", {}, h("div", {}, name, badge), h("small", {}, details));

function buildKeyRow(key, { alerts, paused_by, history_unread }, coin) {
  const signerDown = alerts.some(({ name, subject }) => name === "signer_down" && subject === key.address);
  const badge = signerDown ? createPill("signer down", "bad")
    : key.blocked_by ? createPill(key.blocked_by, "bad")
    : !key.can_sign ? createPill("watched", "plain")
    : key.balance_wei === "0" ? createPill("empty wallet", "bad")
    : key.balance_wei == null ? createPill("balance unknown", "warn")
    : paused_by != null ? createPill("paused", "warn")
    : history_unread ? createPill("reading history", "warn")
    : key.owned_here ? createPill("sending", "good") : createPill("on another instance", "plain");
  return buildRow(h("code", { title: key.address }, abbreviateHex(key.address)), badge, [
    h("span", {}, "Nonce ", h("b", {}, key.chain_nonce == null ? "–" : formatCount(key.chain_nonce))),
    h("span", {}, "In flight ", h("b", {}, formatCount(key.open_transactions))),
    h("span", {}, "Balance ", h("b", {}, key.balance_wei == null ? "–" : `${formatWei(key.balance_wei, 4)} ${coin}`)),
  ]);
}

const buildNodeRow = (node) =>
  buildRow(h("code", {}, node.name), node.healthy ? createPill("up", "good") : createPill("down", "bad"),
    node.failure ? describeNodeFailure(node.failure) : h("span", {}, "Calls ", h("b", {}, formatCount(node.calls))));
