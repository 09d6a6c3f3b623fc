// Polls once a second, one poll at a time, and shows a notice whenever the displayed data is stale.

import { ApiError, getJson, postJson, fetchRecord, session } from "./api.js";
import { renderCharts } from "./charts.js";
import { $, createButton, render } from "./dom.js";
import { formatDuration } from "./format.js";
import { fetchList, renderList, renderTabs } from "./list.js";
import { createNotice, buildNotices, renderOverview } from "./overview.js";
import { parseRoute, buildLink } from "./route.js";
import { prompts } from "./prompts.js";
import { renderRecord } from "./record.js";

const POLL_INTERVAL_MS = 1000;
const STALE_AFTER_MS = 3000;
const FREEZE_MS = 2000;
const SPANS = { "1 min": 60, "5 min": 300 };

let span = 60, latestPoll = 0, timer;
let refreshedAt = Date.now(), executorTime, pollError, resolveResult;
let listRenderedAt = 0, frozenUntil = 0;

async function refreshPage() {
  clearTimeout(timer);
  const poll = ++latestPoll, route = parseRoute(), requestedAt = Date.now();
  const responses = await Promise.all([
    getJson("v1/status"), getJson("console/activity"), fetchList(route), route.id && fetchRecord(route.id),
  ]).catch((error) => error);
  if (poll !== latestPoll) return;
  if (!document.hidden) timer = setTimeout(refreshPage, POLL_INTERVAL_MS);
  pollError = responses instanceof Error ? responses : null;
  if (pollError && !(pollError instanceof ApiError)) throw pollError;
  if (!pollError) {
    renderPage(route, ...responses);
    refreshedAt = requestedAt;
  }
  renderFreshness();
}

function renderPage(route, status, activity, page, record) {
  const { operator } = activity, paused = status.paused_by != null;
  const userLabel = operator ?? (activity.read_only ? "(read only)" : "");
  executorTime = activity.now;
  document.body.classList.toggle("searching", Boolean(route.find));
  render("notices", buildNotices(status));
  render("controls",
    createButton(paused ? "resume" : "pause", paused ? "Resume signing" : "Pause signing", { disabled: !operator }),
    session.token ? createButton("signOut", `Sign out ${userLabel}`.trim()) : createButton("signIn", "Sign in"));
  render("spans", Object.entries(SPANS).map(([name, seconds]) =>
    createButton("span", name, { value: seconds, "aria-current": seconds === span && "true" })));
  renderOverview(status, activity);
  if (!route.find) renderCharts(activity, span);
  renderTabs(route);
  const isFrozen = Date.now() < frozenUntil;
  render("held", isFrozen && `Held still under the pointer, ${formatDuration((Date.now() - listRenderedAt) / 1000)} old`);
  if (!isFrozen) {
    renderList(page, route, activity);
    listRenderedAt = Date.now();
  }
  if (!route.id) return $("drawer").close();
  renderRecord(route.id, record, resolveResult?.id === route.id && resolveResult, activity);
  // A dialog that opens later covers one that is open.
  if (!$("drawer").open && !$("prompt").open) $("drawer").showModal();
}

// Runs on a timer too, since a request to a hung executor stays pending instead of failing.
function renderFreshness() {
  const age = Date.now() - refreshedAt, isLocked = pollError?.status === 401;
  const isStale = Boolean(pollError) || age > STALE_AFTER_MS;
  const ageNote = executorTime ? ` What you see is ${formatDuration(age / 1000)} old.` : "";
  const alertCount = $("notices").querySelectorAll(".bad").length;
  document.body.classList.toggle("stale", isStale);
  document.title = `${isStale && !isLocked && !document.hidden ? "(out of date) " : alertCount ? `(${alertCount}) ` : ""}Surefill`;
  if (isLocked) render("controls", createButton("signIn", "Sign in", { class: "primary" }));
  for (const id of ["freshness", "record-freshness"]) {
    render(id, isStale && (isLocked
      ? createNotice("info", "Locked", "This executor needs a token. Sign in to see it.", ageNote)
      : createNotice("bad", "Out of date", pollError?.message ?? "The executor does not respond.", ageNote, " Trying again.")));
  }
}

const handlers = {
  ...prompts,
  signOut() {
    session.token = "";
    location.reload();
  },
  close() {
    $("drawer").close();
    location.hash = buildLink({ ...parseRoute(), id: null });
  },
  span(_, target) {
    span = +target.value;
  },
  async resolve(id) {
    resolveResult = { id, note: "Querying the chain…" };
    refreshPage();
    resolveResult = await postJson("v1/resolve", { id }).then(
      (resolution) => ({ id, resolution, at: executorTime }),
      ({ message }) => ({ id, note: `The resolve request failed. ${message}` }));
  },
};

// The drawer acts on the settlement that it shows, which for a moment may not be the one in the URL.
document.addEventListener("click", async ({ target }) => {
  const action = target === $("drawer") ? "close" : target.dataset.action;
  if (!action) return;
  await handlers[action]($("record").firstChild?.dataset.key, target);
  refreshPage();
});

// On a busy system every row changes each second, which would make a row impossible to click.
$("list").addEventListener("pointermove", ({ target }) => target.closest("tbody") && (frozenUntil = Date.now() + FREEZE_MS));
$("list").addEventListener("pointerleave", () => (frozenUntil = 0));

$("drawer").addEventListener("cancel", handlers.close);

$("search").addEventListener("submit", async (event) => {
  event.preventDefault();
  const find = event.target.elements.text.value.trim();
  const found = (find && await fetchList({ find }).catch(() => null))?.settlements ?? [];
  location.hash = buildLink({ find, id: found.length === 1 && found[0].id });
});

addEventListener("hashchange", () => {
  resolveResult = null;
  frozenUntil = 0;
  refreshPage();
});
document.addEventListener("visibilitychange", refreshPage);
setInterval(renderFreshness, POLL_INTERVAL_MS / 2);
refreshPage();
