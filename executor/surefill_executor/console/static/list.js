// One page of settlements, so the cost does not depend on their total number.

import { getJson, ignoreBadRequest, fetchRecord } from "./api.js";
import { h, render } from "./dom.js";
import { createCode, formatWei, describeSettlement, formatDuration, createPill, abbreviateHex } from "./format.js";
import { buildLink } from "./route.js";

const PAGE_SIZE = 20;
const TABS = {
  open: { state: "open" },
  uncertain: { state: "uncertain" },
  unclaimed: { state: "unclaimed" },
  ...Object.fromEntries(
    ["success", "reverted", "dropped", "rejected", "released"].map((state) => [state, { state, order: "newest" }])),
  all: { order: "newest" },
};

const getTab = (route) => route.tab ?? "open";

// The page before a settlement is the page after it in the opposite order.
async function fetchPage(query, { after, before }) {
  const fetchSettlements = (parameters) => getJson("v1/settlements", { limit: PAGE_SIZE, ...query, ...parameters });
  if (before) {
    const page = await fetchSettlements({ cursor: before, order: query.order === "newest" ? "oldest" : "newest" });
    if (page.next_cursor) return { settlements: page.settlements.reverse(), hasPrevious: true, hasNext: true };
  }
  const { settlements, next_cursor } = await fetchSettlements({ cursor: after ?? "" });
  return { settlements, hasPrevious: Boolean(after), hasNext: Boolean(next_cursor) };
}

// An order id or a settlement id may look like a hash, so all three lookups run.
async function searchSettlements(route) {
  const { tx_hash, damage } = await getJson("console/search", { text: route.find });
  const [byHash, byOrder, byId] = await Promise.all([
    tx_hash && fetchPage({ tx_hash }, route),
    fetchPage({ order_id: route.find }, route).catch(ignoreBadRequest),
    !route.after && !route.before && fetchRecord(route.find),
  ]);
  const found = [byHash, byOrder].find((page) => page?.settlements.length) ??
    (tx_hash ? await fetchPage({ order_id: tx_hash }, route) : { settlements: [] });
  const others = found.settlements.filter((settlement) => settlement.id !== byId?.id);
  return { ...found, tx_hash, damage, settlements: byId ? [byId, ...others] : others };
}

// Returns null if `route` is invalid.
export async function fetchList(route) {
  if (route.find) return searchSettlements(route).catch(ignoreBadRequest);
  return Object.hasOwn(TABS, getTab(route)) ? fetchPage(TABS[getTab(route)], route).catch(ignoreBadRequest) : null;
}

export function renderTabs(route) {
  const buildTab = (name, to, isCurrent) =>
    h("a", { href: buildLink(to), "data-key": name, "aria-current": isCurrent && "true" }, name);
  render("tabs",
    Object.keys(TABS).map((name) => buildTab(name, { tab: name }, !route.find && name === getTab(route))),
    route.find && buildTab("search", { find: route.find }, true));
}

export function renderList(page, route, activity) {
  if (!page) {
    const home = h("a", { href: buildLink({}) }, "Show the open settlements");
    return render("list", h("p", { class: "empty" }, "This link is damaged. ", home));
  }
  const headings = ["Id", "State", "What", "Transaction", `Fee, ${activity.coin}`, "Age"];
  const replacedNonce = page.tx_hash && page.settlements.some(({ replaced_by }) => replaced_by === page.tx_hash);
  render("list",
    replacedNonce && h("p", { class: "remark", "data-key": "remark" },
      "This transaction took the nonce of each dropped settlement below."),
    page.settlements.length
      ? h("table", {},
        h("thead", {}, h("tr", {}, headings.map((name) => h("th", {}, name)))),
        h("tbody", {}, page.settlements.map((settlement) => buildRow(settlement, route, activity.now))))
      : h("p", { class: "empty" },
        route.find ? describeEmptySearch(page, route) : page.hasPrevious ? "There are no more." : "There are none."),
    (page.hasPrevious || page.hasNext) && buildPager(page, route));
}

function describeEmptySearch({ tx_hash, damage }, route) {
  if (damage) return `This is ${damage}. Copy the whole hash, and search again.`;
  if (!tx_hash) return ["No settlement has the id or order id ", createCode(route.find), "."];
  return ["This journal has nothing for ", createCode(tx_hash), ". That does not prove that nothing settled: ",
    createCode("surefill resolve"), " reads the chain."];
}

function buildPager({ settlements, hasPrevious, hasNext }, { tab, find }) {
  const buildPageLink = (name, isEnabled, to) =>
    h(isEnabled ? "a" : "span", { "data-key": name, href: Boolean(isEnabled) && buildLink({ tab, find, ...to }) }, name);
  return h("footer", { class: "tabs" },
    buildPageLink("First page", hasPrevious),
    buildPageLink("Previous page", hasPrevious, { before: settlements[0]?.seq }),
    buildPageLink("Next page", hasNext, { after: settlements.at(-1)?.seq }));
}

function buildRow(settlement, route, now) {
  const { id, state, reason, tx_hash, fee_wei, created_at } = settlement;
  return h("tr", { "data-key": id },
    h("td", { class: "id" }, h("a", { href: buildLink({ ...route, id }) }, createCode(id))),
    h("td", {}, createPill(state), reason === "stale_store" && state === "held" && [" ", createPill(reason, "warn")]),
    h("td", {}, describeSettlement(settlement)),
    h("td", { class: "faint" }, tx_hash ? createCode(abbreviateHex(tx_hash)) : "unsigned"),
    h("td", { class: "faint" }, fee_wei == null ? "–" : formatWei(fee_wei, 8)),
    h("td", {}, formatDuration(now - created_at)));
}
