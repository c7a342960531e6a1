// A trace's tree of messages. Every display mode is rendered, and `data-mode` on the body selects one.

import { address, query, updateAddress } from "./address.js";
import { el } from "./dom.js";
import { count, signed } from "./format.js";

const MODES = { shaded: "Shaded", text: "Text", raw: "Raw tokens" };
const DARKEST_NATS = 6;

export function modeBar() {
  const asked = address().params.mode;
  document.body.dataset.mode = Object.hasOwn(MODES, asked) ? asked : "shaded";
  const buttons = Object.entries(MODES).map(([mode, title]) => {
    const onchange = () => updateAddress({ mode: (document.body.dataset.mode = mode) });
    const checked = mode === document.body.dataset.mode;
    return el("label", el("input", { type: "radio", name: "mode", checked, onchange }), title);
  });
  const ramp = el("span", "likely", el("span.ramp"), "unlikely");
  const key = el("div.legend.token-key", ramp, el("span.trained", el("span.token", "trained")));
  return el("div.toolbar", el("div.modes", { role: "radiogroup", "aria-label": "Show" }, buttons), key);
}

/** How many nodes come before the model's first reply, or before the first fork. */
export function promptLength({ nodes }) {
  const forked = (index) => nodes.filter((node) => node.parent === nodes[index].parent).length > 1;
  const end = nodes.findIndex((node, index) => node.sampled > 0 || forked(index));
  return end < 0 ? nodes.length : end;
}

export function prompt(trace) {
  const nodes = trace.nodes.length ? trace.nodes.slice(0, promptLength(trace)) : trace.asked;
  const messages = nodes.map((node) => message(node, trace));
  return el("div.thread", messages);
}

/** The nodes from the `start`th on. Where the conversation forks, its branches stand side by side. */
export function conversation(trace, start = 0) {
  const children = Map.groupBy(trace.nodes.keys(), (index) => trace.nodes[index].parent ?? -1);

  function thread(indices, place) {
    const parts = [];
    for (; indices.length === 1; indices = children.get(indices[0]) ?? []) {
      parts.push(message(trace.nodes[indices[0]], trace));
    }
    const branches = indices.map((index, order) => {
      const name = [...place, order + 1];
      return el("details.branch", { open: true }, el("summary", `Branch ${name.join(".")}`), thread([index], name));
    });
    return el("div.thread", parts, branches.length > 0 && el("div.fork", branches));
  }

  return thread(children.get(start - 1) ?? [], []);
}

function message(node, trace) {
  const pieces = node.pieces ?? [];
  const shaded = node.sampled > 0 && pieces.length > 0;
  const calls = node.calls.map((call) => el("div.call", el("b", call.name), el("code", call.arguments)));
  const about = el("small", facts(node, trace).join(" · "));
  return el(
    "article.message",
    { "data-role": node.role, "data-shaded": shaded, "data-spelt": pieces.length > 0 },
    el("header", el("span.role", node.role), node.name && el("code", node.name), about),
    node.reasoning && el("div.text.reasoning", node.reasoning),
    node.parts && el("div.text.illustrated", node.parts.map((part) => part.text ?? image(part.digest, trace.run))),
    !node.parts && (node.content || calls.length === 0) && el("div.text", text(node.content)),
    pieces.length > 0 && el(trace.trained ? "div.spelling.trained" : "div.spelling", pieces.map(piece)),
    calls,
  );
}

function facts(node, trace) {
  if (!node.sampled) return [];
  const offPolicy = node.versions.some((version) => Number(version) !== trace.step - 1);
  return [
    `${count(node.sampled, "token")}, ${trace.trained ? "trained" : "not trained"}`,
    trace.split === "train" && offPolicy && `from version ${node.versions.join(", ")}`,
    node.reward != null && `reward ${signed(node.reward)}`,
    !trace.spelt && node.pieces.length > 0 && "shown as ids, since the run has no tokenizer",
  ].filter(Boolean);
}

function text(content) {
  const [reasoning] = content.match(/^\s*<think>[^]*?(<\/think>|$)/) ?? [""];
  return content ? [reasoning && el("span.reasoning", reasoning), content.slice(reasoning.length)] : el("i", "empty");
}

function image(digest, run) {
  const src = `api/image?${query({ run, digest })}`;
  const onerror = ({ target }) => (target.alt = `The image ${digest} is missing from the run's images folder.`);
  const picture = el("img", { src, alt: "An image", loading: "lazy", onerror });
  return el("a.image", { href: src, target: "_blank", title: "Open at full size" }, picture);
}

function piece({ text, ids, logprobs }) {
  if (!logprobs) return el("span.given", text);
  const style = { "--surprise": Math.sqrt(Math.min(1, Math.abs(Math.min(...logprobs)) / DARKEST_NATS)).toFixed(2) };
  const line = (value, index) =>
    `token ${ids[index]}: log p = ${value.toFixed(3)}, p = ${Math.exp(value).toPrecision(2)}`;
  // The sign for a line break is drawn by CSS, so that it is not copied with the text.
  const parts = text.split(/(\n)/).map((part) => (part === "\n" ? el("span.line-break", part) : part));
  return el("span.token", { style, title: logprobs.map(line).join("\n") }, parts);
}
