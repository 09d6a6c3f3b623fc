// User-facing descriptions of states, reasons and node failures.

export const isOpen = ({ state }) => ["queued", "held", "pending", "uncertain"].includes(state);

const STATE_DESCRIPTIONS = {
  queued: "It is stored, and not signed yet.",
  held: "It waits for the settlements that it depends on.",
  pending: "It is signed, and may still mine.",
  uncertain: "It is signed, and the chain's answers are missing or disagree. It may still mine.",
  success: "It is on chain.",
  reverted: "It mined, and this call reverted.",
  dropped: "Another transaction took its nonce, so it can never mine.",
  rejected: "It cannot mine, and will not be signed.",
  released: "An operator released it with no proof from the chain, so it may still turn out to have settled.",
};
const REASON_DESCRIPTIONS = {
  "held stale_store": "The journal may have been rolled back and lost a cancel of it. It is held until it is posted again, cancelled or expired, or an operator runs surefill recover --no-data-loss.",
  "reverted no_proof": "It mined without the event that proves a success.",
  "dropped cancelled": "Our cancel took its nonce, so it can never mine.",
  "dropped operator": "Our cancel took its nonce, so it can never mine.",
};

export function describeState({ state, reason, revert }) {
  const unknownError = revert && !revert.name && revert.data !== "0x";
  const hint = unknownError ? " No known ABI has its error; add the contract's to ERROR_ABI_FILES." : "";
  return (REASON_DESCRIPTIONS[`${state} ${reason}`] ?? STATE_DESCRIPTIONS[state]) + hint;
}

// Returns the action that the caller should take. A matching engine reserves a pair of orders for each trade.
export function getAdvice(settlement) {
  const isTrade = settlement.kind === "trade";
  if (isOpen(settlement)) return isTrade ? "Keep the pair." : "Do not send it again under another id.";
  if (settlement.state === "success" && settlement.recovered) {
    return "It was recovered from the chain, so its caller may have booked it already. Check your books, and do not send it again.";
  }
  if (settlement.state === "success") return isTrade ? "Finalize the pair." : "Book it, and do not send it again.";
  if (settlement.state === "released") {
    return `${isTrade ? "Release the pair, but do not match this quantity" : "Do not send it"} again. Run surefill audit once a node answers.`;
  }
  return isTrade ? "Release the pair." : "It did not settle.";
}

export function describeNodeFailure(cause) {
  const status = Number(cause.match(/^HTTP (\d+)/)?.[1]);
  if (status === 401 || status === 403) return "The provider refuses the API key.";
  if (status === 429) return "The provider's rate limit or quota is used up.";
  if (status) return `It answers with an error (HTTP ${status}).`;
  if (/Timeout/.test(cause)) return "It does not answer in time.";
  if (/SSL|Certificate/.test(cause)) return "The TLS connection to it fails.";
  if (/DNS/.test(cause)) return "Its host name is not found.";
  return /^[A-Z]\w+$/.test(cause) ? "The connection to it fails." : `It ${cause}.`;
}
