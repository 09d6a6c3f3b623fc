// Operator actions. Each one that changes state asks for confirmation, and describes its effect.

import { ApiError, getJson, buildSettlementPath, postJson, fetchRecord, session } from "./api.js";
import { $ } from "./dom.js";
import { escapeInvisible } from "./format.js";
import { getAdvice } from "./descriptions.js";

// The dialog stays open until `onSubmit` succeeds or the operator closes it. If `onSubmit` returns a message,
// the dialog shows it and hides the submit button.
function openPrompt({ title, text, submitLabel, colorClass = "primary", fieldLabel, isSecret, onSubmit }) {
  const dialog = $("prompt"), form = dialog.querySelector("form"), input = form.elements.response;
  $("prompt-title").textContent = escapeInvisible(title);
  $("prompt-text").textContent = text;
  $("prompt-error").textContent = "";
  $("prompt-field").hidden = !fieldLabel;
  $("prompt-field").firstChild.textContent = fieldLabel ?? "";
  Object.assign($("prompt-go"), { textContent: submitLabel, className: colorClass, hidden: false, disabled: false });
  Object.assign(input, { value: "", required: Boolean(fieldLabel), type: isSecret ? "password" : "text" });
  $("prompt-back").onclick = () => dialog.close();
  const handleSubmit = form.onsubmit = async (event) => {
    event.preventDefault();
    $("prompt-go").disabled = true;
    $("prompt-error").textContent = "";
    const result = await onSubmit(input.value.trim()).then((message) => ({ message }), (error) => ({ error }));
    if (form.onsubmit !== handleSubmit) return; // The dialog was closed and reused for another prompt.
    const { message, error } = result;
    Object.assign($("prompt-go"), { disabled: Boolean(message), hidden: Boolean(message) });
    if (!message && !error) return dialog.close();
    const retryHint = error?.isInconclusive && !isSecret ? " It may have acted; trying again is safe." : "";
    $("prompt-error").textContent = message ?? error.message + retryHint;
  };
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

const describeLateAction = (settlement) =>
  settlement?.state === "success" ? `Too late: it has settled. ${getAdvice(settlement)}` : undefined;

const createPostAction = (path) => async () => void (await postJson(path));

export const prompts = {
  signIn: () => openPrompt({
    title: "Sign in", submitLabel: "Sign in", fieldLabel: "Token", isSecret: true,
    text: "A token from OPERATOR_TOKENS lets you act, under your name. READ_TOKEN lets you look. The token is kept until this tab closes.",
    async onSubmit(token) {
      const { operator, read_only } = await getJson("console/activity", {}, token);
      // An executor that needs no token accepts any.
      if (!operator && !read_only && await getJson("console/activity", {}, "").then(() => true, () => false)) {
        throw new ApiError(401, "This is not one of the executor's OPERATOR_TOKENS.");
      }
      session.token = token;
    },
  }),
  pause: () => openPrompt({
    title: "Pause signing?", submitLabel: "Pause", colorClass: "danger", onSubmit: createPostAction("v1/pause"),
    text: "No instance will sign a new settlement until you resume. What is already signed can still mine. A request whose caller stops waiting meanwhile is rejected.",
  }),
  resume: () => openPrompt({
    title: "Resume signing?", submitLabel: "Resume", onSubmit: createPostAction("v1/resume"),
    text: "Everything that is queued will be signed and sent.",
  }),
  cancel: (id) => openPrompt({
    title: `Cancel ${id}?`, submitLabel: "Cancel it", colorClass: "danger",
    text: "If it is unsigned, it is rejected now. If it is signed, a cancel races it for the nonce, and it may still settle.",
    onSubmit: () => postJson(`${buildSettlementPath(id)}/cancel`).then(describeLateAction),
  }),
  release: (id) => openPrompt({
    title: `Release ${id}?`, submitLabel: "Release it", colorClass: "danger", fieldLabel: "What you checked, for the record",
    text: "This starts a cancel, and takes effect when the chain proves the drop. A receipt overrules it. If the chain gives no answer for long, an hour by default, it takes effect without proof.",
    onSubmit: (reference) => postJson(`${buildSettlementPath(id)}/release`, { reference }).then(describeLateAction,
      async (error) => (error.status === 409 && describeLateAction(await fetchRecord(id))) || Promise.reject(error)),
  }),
  acknowledge: (id) => openPrompt({
    title: `Mark ${id} as booked?`, submitLabel: "It is booked", onSubmit: createPostAction(`${buildSettlementPath(id)}/acknowledge`),
    text: "Its caller never heard that it settled. Confirm only once your books show it. Your name and the time go on record.",
  }),
};
