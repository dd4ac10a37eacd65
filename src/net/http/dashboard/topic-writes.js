// Publishing and erasing.

import { absentOn, request } from "./api.js";
import { danger, dialog, primary } from "./dialog.js";
import { checkField, el, explain, field, input, select } from "./dom.js";
import { full, plural } from "./format.js";
import { POSITIONS, readPosition } from "./position.js";
import { sleep, successive } from "./tasks.js";

const TYPING_MS = 400;

/** @param {string} filter the topic is suggested from it */
export function publish(filter) {
  const suggested = filter.replace(/\/#$/, "").replace(/[+#].*/, "");
  const topic = input({ value: suggested, required: true, className: "mono" });
  const payload = el("textarea", { rows: 6, spellcheck: false, autofocus: suggested === filter && filter !== "" });
  const [qos, retain] = [select(["0", "1", "2"], "1"), input({ type: "checkbox" })];
  const options = el("div", "options", field("QoS", qos), checkField("Retain", retain));
  dialog("Publish a message", [field("Topic", topic), field("Payload", payload), options], {
    submit: primary("Publish"),
    async run(write, signal) {
      const message = { topic: topic.value, payload: payload.value, qos: Number(qos.value), retain: retain.checked };
      const clears = message.retain && message.payload === "";
      const lookUp = () => request("retained/list", { filter: message.topic, limit: 1, maxPayload: 0 }, signal);
      if (clears && (await lookUp().catch(absentOn("forbidden")))?.messages.length === 0) {
        throw new Error(`${full(message.topic)} has no retained message to clear, so nothing was published.`);
      }
      const { offset } = await write("publish", message);
      if (clears) return "The retained message is cleared.";
      return offset === undefined ? "Published." : `Published at offset ${offset}.`;
    },
  });
}

/** @param {{messages: number, retained: number}} counts */
const describe = ({ messages, retained }) =>
  `${plural(messages, "message")} and ${plural(retained, "retained message")}`;

/**
 * Erases a range as it was when it was counted, so that what came later stays.
 * @param {string} filter
 */
export function erase(filter) {
  const from = input({ value: "earliest", required: true, className: "mono" });
  const to = input({ value: "latest", required: true, className: "mono" });
  const counted = el("p", { className: "callout", role: "status" });
  const submit = danger("Erase");
  let range = {};
  const warning = "They go for good, from history, from every backlog and from the disk. Subscribers are not told.";
  const content = [
    el("p", {}, warning),
    el("div", "pair", field("From", from), field("Up to", to)),
    el("small", {}, POSITIONS),
    counted,
  ];
  const open = dialog(`Erase the messages of ${full(filter)}?`, content, {
    submit,
    run: async (write) => `Erased ${describe(await write("history/erase", range))}.`,
  });

  const nextSignal = successive(open);
  const recount = async (/** @type {number} */ delayMs) => {
    const signal = nextSignal();
    submit.disabled = true;
    counted.textContent = "Counting…";
    await sleep(delayMs, signal);
    try {
      const asked = { filter, from: readPosition(from.value), to: readPosition(to.value) };
      const counts = await request("history/erase", { ...asked, dryRun: true }, signal);
      range = { ...asked, asOf: counts.asOf };
      submit.disabled = counts.messages + counts.retained === 0;
      counted.textContent = submit.disabled ? "There is nothing to erase." : `This erases ${describe(counts)}.`;
    } catch (error) {
      if (!signal.aborted) counted.textContent = explain(error);
    }
  };
  from.oninput = to.oninput = () => void recount(TYPING_MS);
  void recount(0);
}
