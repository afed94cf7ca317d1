// From the totals in two statuses to rates, and to what limits the ring.

const WINDOW_S = 5;
const SATURATED = 0.8;
const KV_FULL = 0.9;

const largest = (items, value) => items.reduce((a, b) => (value(b) > value(a) ? b : a));
const sum = (values) => values.reduce((a, b) => a + b, 0);

// A rate that cannot be known yet is NaN.
function measure(before, now) {
  const seconds = now.at_s - before.at_s;
  const steps = now.steps - before.steps;
  const tokens = now.generated_tokens - before.generated_tokens;
  const stages = now.stages.map((stage) => {
    const busyS = stage.busy_s - before.stages.find((old) => old.rank === stage.rank)?.busy_s;
    return {
      ...stage,
      name: `stage ${stage.rank}`,
      // A step's time is counted when it comes back, so a window can hold a little too much.
      share: Math.min(busyS / seconds, 1),
      stepS: busyS / steps,
      kvShare: stage.kv_used_bytes / stage.kv_bytes,
    };
  });
  const hops = now.hops.map((hop) => {
    const old = before.hops.find((each) => each.source === hop.source);
    const rate = (hop.sent_bytes - old?.sent_bytes) / seconds;
    const share = hop.bytes_per_s ? Math.min(rate / hop.bytes_per_s, 1) : NaN;
    return { ...hop, name: `link ${hop.source} → ${hop.target}`, rate, share };
  });
  const tokensPerTrip = tokens / (now.request_trips - before.request_trips);
  const ring = { ...now, stages, hops, tokensPerS: tokens / seconds, tokensPerTrip };
  ring.limit = findLimit(ring, steps);
  for (const part of [...stages, ...hops]) {
    const isDown = part.reachable === false || part.path === "down";
    part.tone = isDown ? "bad" : part === ring.limit.part ? "limit" : "";
  }
  return ring;
}

const isPaused = (status) => status.state === "broken" || status.state === "rejoining";

function findLimit(ring, steps) {
  const { stages, hops } = ring;
  if (isPaused(ring)) return { title: "Paused.", text: "Requests go on when the ring is whole." };
  if (!ring.running && !ring.waiting) return { title: "Idle.", text: "No request is running." };
  if (!steps || !stages.length) return { title: "Working.", text: "No step has been timed yet." };
  const blame = (part, what, text) => ({ part, title: `Bottleneck: ${what}.`, text });

  const busiest = largest([...stages, ...hops], (part) => part.share || 0);
  if (busiest.share >= SATURATED && hops.includes(busiest)) {
    const use = `It carries ${bitRate(busiest.rate)} of ${bitRate(busiest.bytes_per_s)}.`;
    return blame(busiest, busiest.name, `${use} Activations in int8 are smaller.`);
  }
  if (busiest.share >= SATURATED) {
    const hasRelief = stages.some((stage) => stage.share < busiest.share - 0.15);
    const fix = hasRelief ? "Give it fewer layers." : "Only more or faster devices would help.";
    return blame(busiest, busiest.name, `It computes ${percent(busiest.share)} of the time. ${fix}`);
  }

  const fullest = largest(stages, (stage) => stage.kvShare || 0);
  if (ring.waiting && fullest.kvShare >= KV_FULL) {
    const text = `It is ${percent(fullest.kvShare)} full, and requests wait. Give it fewer layers.`;
    return blame(fullest, `the KV cache of ${fullest.name}`, text);
  }

  const computeS = sum(stages.map((stage) => stage.stepS || 0));
  const travelS = sum(hops.map((hop) => hop.rtt_s / 2));
  const trip = `A trip computes for ${duration(computeS)} and travels for ${duration(travelS)}.`;
  const fix = ring.waiting
    ? "Requests wait, so a higher max_num_seqs may help."
    : "More requests at once, or speculation, would fill the ring.";
  if (travelS > computeS) {
    const longest = largest(hops, (hop) => hop.rtt_s);
    return blame(longest, `distance, most of all ${longest.name}`, `${trip} ${fix}`);
  }
  return { title: "Room to spare.", text: `${trip} ${fix}` };
}
