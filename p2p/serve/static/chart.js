// Tokens per second since the page was opened. Red bands are the times when the ring was paused.

const SPANS_S = [30, 60, 120, 300, 600];

// The lowest round number that is at least `value`, and whose half is round too.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((multiple) => multiple * unit >= value);
}

function drawChart(points) {
  const chart = byId("chart");
  const { width, height } = chart.getBoundingClientRect();
  const [left, top, bottom] = [48, 8, height - 22];
  const nowS = points.at(-1)?.atS;
  const spanS = SPANS_S.find((span) => !(nowS - points[0]?.atS > span)) ?? SPANS_S.at(-1);
  const most = roundUp(Math.max(10, ...points.map((point) => point.rate)));
  const x = (point) => width - ((nowS - point.atS) / spanS) * (width - left);
  const y = (rate) => bottom - (rate / most) * (bottom - top);

  const parts = [0, most / 2, most].flatMap((rate) => [
    svg("path", { class: "grid", d: `M${left} ${y(rate)}H${width}` }),
    svg("text", { class: "end", x: left - 8, y: y(rate) }, figure(rate)),
  ]);
  const ago = spanS < 120 ? `${spanS} s ago` : `${spanS / 60} min ago`;
  parts.push(
    svg("text", { class: "start", x: left, y: height - 8 }, ago),
    svg("text", { class: "end", x: width, y: height - 8 }, "now"),
  );
  if (points.length > 1) {
    const line = points.map((point) => `${x(point)} ${y(point.rate)}`).join("L");
    const bands = points.map((point, index) =>
      index && point.paused ? `M${x(points[index - 1])} ${top}H${x(point)}V${bottom}H${x(points[index - 1])}z` : "",
    );
    parts.push(
      svg("path", { class: "outage", d: bands.join("") }),
      svg("path", { class: "area", d: `M${x(points[0])} ${bottom}L${line}V${bottom}z` }),
      svg("path", { class: "curve", d: `M${line}` }),
    );
  }
  chart.replaceChildren(...parts);
}
