// Asks for the status twice a second and shows it. URLs are relative, to work behind a proxy.

const POLL_MS = 500;
const TIMEOUT_MS = 5000;
const NOTICES = {
  starting: ["limit", "The server is starting."],
  broken: ["bad", "The ring is broken."],
  rejoining: ["limit", "A stage is rejoining."],
  draining: ["limit", "The server is finishing its requests, and takes no new ones."],
  offline: ["bad", "The server does not answer. These figures are old."],
  stale: ["limit", "The engine has stopped reporting. These figures are old."],
};

let key = "";
let recent = []; // the statuses of the last WINDOW_S
let points = [];
let freshAtMs = 0;
let drawn = { shape: "", updates: [] };

function call(url, options) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, so a key in any script goes as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  return fetch(url, { ...options, headers });
}

function showState(state, reason = "") {
  const [tone, title] = NOTICES[state] ?? [state === "ready" ? "good" : "", ""];
  byId("state").dataset.tone = byId("notice").dataset.tone = tone;
  byId("notice").hidden = !title;
  byId("live").classList.toggle("stale", state === "offline" || state === "stale");
  setText(byId("state"), state);
  setText(byId("notice-title"), title);
  setText(byId("reason"), reason);
}

function show(status) {
  const last = recent.at(-1);
  if (status.at_s === last?.at_s && status.state === last.state) {
    // A broken ring's reason says more than the age of its status.
    const isStale = performance.now() - freshAtMs > TIMEOUT_MS && !isPaused(status);
    showState(isStale ? "stale" : status.state, status.reason);
    return;
  }
  freshAtMs = performance.now();
  // Totals fall only when another rank 0 has taken over, and a stage's when a pool has a new cut.
  if (last && ["at_s", "steps", "generated_tokens"].some((name) => status[name] < last[name])) {
    recent = [];
    points = [];
  }
  const isRecut = (stage, rank) => !(stage.busy_s >= last.stages[rank]?.busy_s);
  if (last && (status.stages.length !== last.stages.length || status.stages.some(isRecut))) recent = [];
  recent.push(status);
  while (recent.length > 2 && status.at_s - recent[1].at_s >= WINDOW_S) recent.shift();
  const ring = measure(recent[0], status);
  if (Number.isFinite(ring.tokensPerS)) {
    points.push({ atS: status.at_s, rate: ring.tokensPerS, paused: isPaused(status) });
    points = points.filter((point) => status.at_s - point.atS <= SPANS_S.at(-1));
  }
  showState(status.state, status.reason);
  draw(ring);
}

function draw(ring) {
  const shape = JSON.stringify([ring.stages.map(layerRange), ring.hops.map((hop) => hop.name)]);
  if (shape !== drawn.shape) drawn = { shape, updates: [buildDiagram(ring), buildStages(ring)] };
  for (const update of drawn.updates) update(ring);
  drawChart(points);
  byId("limit").dataset.tone = ring.limit.part ? "limit" : "";
  const texts = {
    model: ring.model,
    "limit-title": ring.limit.title,
    "limit-text": ring.limit.text,
    running: figure(ring.running),
    waiting: figure(ring.waiting),
    "in-flight": figure(ring.steps_in_flight),
    "per-trip": figure(ring.tokensPerTrip),
    recoveries: figure(ring.recoveries),
  };
  for (const [id, text] of Object.entries(texts)) setText(byId(id), text);
}

function askForKey() {
  setText(byId("refused"), key ? "The server refused that key." : "");
  key = "";
  showState("locked");
  byId("live").hidden = byId("pool").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function poll() {
  const ask = (url) => call(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  let status;
  try {
    const [ring, pool] = await Promise.all([ask("ring/status"), ask("ring/pool")]);
    if (pool.status === 401) return askForKey();
    showPool(await (await succeeded(pool)).json());
    if (ring.status === 503) {
      byId("live").hidden = true;
      showState("starting");
    } else {
      status = await (await succeeded(ring)).json();
    }
  } catch {
    showState("offline");
  }
  setTimeout(poll, POLL_MS);
  if (status) {
    byId("live").hidden = false;
    show(status);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  byId("key").value = "";
  byId("login").hidden = true;
  poll();
});
addEventListener("resize", () => drawChart(points));
startChat(call);
poll();
