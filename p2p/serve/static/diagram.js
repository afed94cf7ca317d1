// The ring as a circle: clockwise from rank 0, with each stage's busy share as its rim.

const RADIUS = 140;

const at = (angle, radius) => ({ x: radius * Math.cos(angle), y: radius * Math.sin(angle) });

// Draws the ring's shape, and returns the function that fills in its figures.
function buildDiagram({ stages, hops }) {
  const count = stages.length;
  const nodeRadius = count <= 4 ? 32 : count <= 8 ? 25 : count <= 16 ? 16 : 260 / count;
  const turn = (2 * Math.PI) / count;
  const angleOf = (rank) => (count === 2 ? Math.PI : -Math.PI / 2) + rank * turn;
  const links = hops.map((hop) => buildLink(angleOf(hop.source), turn, nodeRadius, count <= 8));
  const nodes = stages.map((stage) => buildNode(stage, angleOf(stage.rank), nodeRadius, count));
  const rate = svg("text", { id: "rate", class: "rate", y: -8 });
  byId("diagram").replaceChildren(
    ...[...links, ...nodes].map((part) => part.element),
    rate,
    svg("text", { y: 26 }, "tokens per second"),
  );
  return (ring) => {
    setText(rate, figure(ring.tokensPerS));
    links.forEach((link, index) => link.update(ring.hops[index]));
    nodes.forEach((node, index) => node.update(ring.stages[index]));
  };
}

function buildNode(stage, angle, radius, count) {
  const { x, y } = count === 1 ? { x: 0, y: -RADIUS + 45 } : at(angle, RADIUS);
  const gauge = svg("circle", { class: "gauge", r: radius, pathLength: 1, transform: "rotate(-90)" });
  const hasRoom = radius >= 25;
  const rank = svg("text", { class: "rank", y: hasRoom ? -7 : 0 }, stage.rank);
  rank.style.fontSize = `${hasRoom ? 0.58 * radius : 0.8 * radius}px`;
  const busy = svg("text", { y: 0.38 * radius });
  const outside = at(angle, radius + 14 + 20 * Math.abs(Math.cos(angle)));
  const label = count <= 4 ? `layers ${layerRange(stage)}` : layerRange(stage);
  // Beside the circle there is room for a short label only.
  const isBeside = count <= 4 && Math.abs(outside.x) > 1;
  const place = isBeside ? { x: Math.sign(x) * 44, y: radius + 18 } : outside;
  const element = svg(
    "g",
    { class: "stage", transform: `translate(${x} ${y})` },
    svg("circle", { class: "track", r: radius }),
    ...[gauge, rank, ...(hasRoom ? [busy] : [])],
    ...(count <= 16 ? [svg("text", place, label)] : []),
  );
  const update = (now) => {
    element.dataset.tone = now.tone;
    gauge.setAttribute("stroke-dasharray", `${now.share || 0} 1`);
    setText(busy, now.reachable ? percent(now.share) : "lost");
  };
  return { element, update };
}

function buildLink(start, turn, nodeRadius, hasLabel) {
  const gap = (1.15 * nodeRadius + 3) / RADIUS;
  const from = at(start + gap, RADIUS);
  const tip = start + turn - gap - 7 / RADIUS;
  const to = at(tip, RADIUS);
  const label = svg("text", at(start + turn / 2, turn > 3 ? RADIUS + 18 : RADIUS - 30));
  const element = svg(
    "g",
    { class: "link" },
    svg("path", { class: "arc", d: `M${from.x} ${from.y}A${RADIUS} ${RADIUS} 0 0 1 ${to.x} ${to.y}` }),
    svg("path", {
      class: "arrow",
      d: "M-1 -4.5L7 0L-1 4.5z",
      transform: `translate(${to.x} ${to.y}) rotate(${(tip * 180) / Math.PI + 90})`,
    }),
    ...(hasLabel ? [label] : []),
  );
  const update = (hop) => {
    Object.assign(element.dataset, { tone: hop.tone, path: hop.path });
    const rtt = duration(hop.rtt_s);
    const text = turn > 3 ? `${hop.path} · ${rtt} · ${bitRate(hop.rate)}` : rtt;
    setText(label, hop.path === "down" ? "down" : text);
  };
  return { element, update };
}
