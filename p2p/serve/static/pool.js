// A pool's members, its plan, and what has changed of late.

const ROLE_TONES = { stage: "good", preparing: "limit", leaving: "limit", unusable: "bad" };
const POOL_STATES = {
  waiting: "The pool cannot serve yet.",
  preparing: "Members are getting their layers.",
  loading: "The ring is starting.",
  ready: "The plan:",
};
const OUTCOMES = ["passed", "failed", "unclear"];
let shownPool = "";

const ranges = (pairs) => pairs.map(([first, last]) => layerRange({ first_layer: first, last_layer: last })).join(", ");

function memberRow(member) {
  const note = (text) => html("small", {}, html("bdi", {}, text));
  const share = member.done_bytes / member.total_bytes;
  const indirect = Object.entries(member.paths).filter(([, path]) => path !== "direct");
  const cells = {
    Member: [html("bdi", {}, member.name), note(member.is_leader ? "the leader" : "")],
    Role: [html("span", { class: "role" }, member.role)],
    Layers: [html("span", {}, ranges(member.layers) || "–"), note(member.next_layers.length ? `next ${ranges(member.next_layers)}` : "")],
    Offers: member.devices.flatMap((device) => [html("span", {}, size(device.offered_bytes)), note(device.name)]),
    Link: [
      html("span", {}, member.path ? `${member.path}, ${duration(member.rtt_s)}` : "–"),
      ...indirect.map(([name, path]) => note(`${path} to ${name}`)),
    ],
    Audits: [
      html("span", {}, OUTCOMES.filter((name) => member.audits[name]).map((name) => `${member.audits[name]} ${name}`).join(", ") || "–"),
      note(member.is_suspect ? "being audited again" : ""),
    ],
    Doing: [html("bdi", {}, member.problem || member.doing || "–")],
  };
  if (member.total_bytes) {
    cells.Doing.push(html("progress", { value: share }), note(`${size(member.done_bytes)} of ${size(member.total_bytes)}`));
  }
  const drawnCells = Object.entries(cells).map(([title, inside]) => html("td", { "data-title": title }, ...inside));
  return html("tr", { "data-tone": member.is_suspect ? "bad" : (ROLE_TONES[member.role] ?? "") }, ...drawnCells);
}

function showPool(pool) {
  byId("pool").hidden = !pool;
  const text = JSON.stringify({ ...pool, at: 0 });
  if (!pool || text === shownPool) return;
  shownPool = text;
  if (byId("live").hidden) setText(byId("model"), pool.model);
  setText(byId("plan-title"), POOL_STATES[pool.state]);
  setText(byId("plan-text"), pool.reason);
  const audited = `Audits check ${+(100 * pool.audit_rate).toPrecision(6)}% of requests, and have removed ${pool.expelled}.`;
  setText(byId("auditing"), pool.audit_problem ? `There are no audits: ${pool.audit_problem}` : pool.audit_rate ? audited : "There are no audits.");
  byId("members").replaceChildren(...pool.members.map(memberRow));
  byId("changes").replaceChildren(
    ...pool.changes.toReversed().map((change) => {
      const time = html("time", {}, new Date(1000 * change.at).toLocaleTimeString());
      return html("li", { class: change.is_warning ? "error" : "" }, time, " ", html("bdi", {}, change.text));
    }),
  );
}
