// Many replies to one task: those of a group, side by side, or all of them across training.

import { groupLink, traceLink, traceLocation } from "./address.js";
import { allRollouts, get } from "./api.js";
import { advantage, advantageBar, badges, failure } from "./badges.js";
import { chart } from "./chart.js";
import { conversation, modeBar, prompt, promptLength } from "./conversation.js";
import { el, fill } from "./dom.js";
import { count, mean, number, score } from "./format.js";
import { heading, reasons, taskButton, taskFacts } from "./trace.js";

const meanReward = (rows) => mean(rows.map((row) => row.reward).filter((reward) => reward != null));
const columns = (rows) => ({ "--column": mean(rows.map((row) => row.tokens)) > 120 ? "440px" : "258px" });
const traceOf = (run, row) => get("trace", traceLocation(run, row));

export async function groupPage(root, { run, params, visit }) {
  const { rows, first, amount } = await load(run, { ...params, sort: "reward" });
  const about = `${first.split} · ${first.env} · ${amount} · mean reward ${score(meanReward(rows))}`;
  const tied = first.split === "train" && !first.error && !first.trained && rows.every((row) => !row.advantage);
  const title = `Group ${first.group} of step ${number(first.step)}`;
  const header = heading(run, title, [about, tied && el("span.badge.caution", "no signal")], taskButton(run, first));
  fill(root, header, task(first), modeBar(), cards(run, rows, first));
  await loadCardsAbove(root, visit.scroll);
}

export async function taskPage(root, { run, params, visit }) {
  const { rows, first, amount } = await load(run, { ...params, order: "asc" });
  const groups = [...Map.groupBy(rows, (row) => `${row.file} ${row.env} ${row.group}`).values()];
  const lines = [...Map.groupBy(groups, ([row]) => row.split)].map(([split, each]) => ({
    label: split,
    colour: run.colour,
    dash: split === "eval" ? "3 5" : null,
    changes: run.changes,
    href: (step) => groupLink(run, each.find(([row]) => row.step === step)[0]),
    points: each.map((group) => [group[0].step, meanReward(group)]).filter(([, reward]) => reward != null),
  }));
  const drawn = lines.filter((line) => line.points.length > 1);
  const step = (group) => {
    const title = el("a", { href: groupLink(run, group[0]) }, `Step ${number(group[0].step)}`);
    const about = el("small", `${group[0].split} · mean reward ${score(meanReward(group))}`);
    const selector = group.length > 1 ? "section.moment.many" : "section.moment";
    return el(selector, el("h2", title, about), cards(run, group, first));
  };
  fill(
    root,
    heading(run, "One task across training", `${first.env} · ${amount}`),
    task(first),
    drawn.length > 0 && chart("Mean reward on this task", drawn),
    modeBar(),
    el("div.replies", { style: columns(rows) }, groups.map(step)),
  );
  await loadCardsAbove(root, visit.scroll);
}

/** A card grows as it loads, so a scroll position can be restored only once the cards above it have loaded. */
async function loadCardsAbove(root, scroll) {
  for (const card of scroll > 0 ? root.querySelectorAll(".reply") : []) {
    if (!card.isConnected || card.offsetTop > scroll + innerHeight) return;
    await card.load();
  }
}

async function load(run, filters) {
  const { rows, total } = await allRollouts({ ...filters, run: run.name });
  if (rows.length === 0)
    throw new Error("These rollouts are not in the run. A resume may have repeated their step.");
  const amount = (total > rows.length ? `the first ${number(rows.length)} of ` : "") + count(total, "rollout");
  return { rows, amount, first: await traceOf(run, rows[0]) };
}

function task(trace) {
  const facts = taskFacts(trace).filter(Boolean);
  return el("div.trace", prompt(trace), facts.length > 0 && el("div.card.facts", facts));
}

/** A card fetches its trace when it comes near the screen. It leaves out a prompt that is the same as `first`'s. */
function cards(run, rows, first) {
  const largest = Math.max(...rows.map((row) => Math.abs(row.advantage ?? 0)));
  const opening = (trace) =>
    JSON.stringify(trace.nodes.slice(0, promptLength(trace)).map((node) => node.parts ?? node.content));
  const card = (row) => {
    const problem = el("div", failure(row.error, row.failure));
    const body = el("div.body", el("p.quiet", row.reply));
    const fetchTrace = async () => {
      observer.disconnect();
      try {
        const trace = await traceOf(run, row);
        const rewards = Object.entries(trace.rewards ?? {});
        const parts = rewards.map(([name, value]) => el("span.badge", `${name} ${number(value)}`));
        fill(problem, failure(row.error, trace.failure));
        fill(body, conversation(trace, opening(trace) === opening(first) ? promptLength(trace) : 0), reasons(trace));
        body.after(el("footer", badges(row), parts));
      } catch (error) {
        fill(body, el("p.quiet", error.message));
      }
    };
    let loading;
    const load = () => (loading ??= fetchTrace());
    const loadIfNear = (entries) => entries.at(-1).isIntersecting && load();
    const observer = new IntersectionObserver(loadIfNear, { rootMargin: "600px" });
    observer.observe(body);
    const scores = [el("span", el("small", "reward "), el("b.reward", score(row.reward)))];
    if (row.advantage != null)
      scores.push(el("span", el("small", "advantage "), el("b.advantage", advantage(row.advantage))));
    const head = el("a.scores", { href: traceLink(run, row), title: "Open this rollout" }, scores);
    const element = el("article.card.reply", head, advantageBar(row.advantage, largest), problem, body);
    return Object.assign(element, { load });
  };
  return el("div.replies", { style: columns(rows) }, rows.map(card));
}
