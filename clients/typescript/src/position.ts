/** A position is a point in one journal's history: `journal.seq.time`. */

export const POSITION_HEADER = "Surefill-Position";
export const JOURNAL_CHANGED = 412;

export function parsePosition(text: string): { journal: string; seq: number } {
  const [, journal, seq] = /^([^.]+)\.(\d+)\.\d+$/.exec(text) ?? [];
  if (!journal || !seq) throw new SyntaxError(`invalid position: ${text}`);
  return { journal, seq: Number(seq) };
}

/** Keeps `tracked` if `received` is from another journal, so that the next request detects the change. */
export function selectNewestPosition(tracked: string | undefined, received: string): string {
  const next = parsePosition(received);
  if (tracked === undefined) return received;
  const last = parsePosition(tracked);
  return next.journal === last.journal && next.seq > last.seq ? received : tracked;
}
