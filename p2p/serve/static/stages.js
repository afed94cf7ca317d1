// The cut of the layers, and a row of figures for each stage.

// Each column gives a cell's text, its note, and perhaps a share to draw as a bar.
const COLUMNS = {
  Rank: (stage) => [stage.rank, stage.reachable ? "" : "lost"],
  Machine: (stage) => [stage.host || "–", stage.device],
  Layers: (stage) => [layerRange(stage), ""],
  Busy: (stage) => [percent(stage.share), `${duration(stage.stepS)} a step`, stage.share || 0],
  "KV cache": (stage) => [percent(stage.kvShare), `of ${size(stage.kv_bytes)}`, stage.kvShare || 0],
  "Peak memory": ({ peak_bytes: host, peak_device_bytes: device }) =>
    device ? [size(device), `host ${size(host)}`] : [size(host), ""],
  "Link onward": (_, hop) => {
    if (!hop) return ["–", ""];
    if (hop.path === "down") return [`to ${hop.target}, down`, ""];
    const capacity = hop.bytes_per_s ? ` of ${bitRate(hop.bytes_per_s)}` : "";
    return [`to ${hop.target}, ${hop.path}, ${duration(hop.rtt_s)}`, bitRate(hop.rate) + capacity];
  },
};

function buildStages({ stages }) {
  const titles = Object.keys(COLUMNS);
  const slices = stages.map((stage) => {
    const label = (stages.length <= 3 ? "layers " : "") + layerRange(stage);
    const slice = html("div", {}, html("span", {}, label));
    slice.style.flexGrow = stage.last_layer - stage.first_layer + 1;
    return slice;
  });
  const rows = stages.map(() => html("tr", {}, ...titles.map(buildCell)));
  byId("layers").replaceChildren(...slices);
  byId("columns").replaceChildren(...titles.map((title) => html("th", { scope: "col" }, title)));
  byId("rows").replaceChildren(...rows);
  return (ring) =>
    ring.stages.forEach((stage, index) => {
      const row = rows[index];
      const hop = ring.hops.find((each) => each.source === stage.rank);
      slices[index].dataset.tone = row.dataset.tone = stage.tone;
      row.lastChild.dataset.tone = hop?.tone ?? "";
      titles.forEach((title, column) => fillCell(row.cells[column], ...COLUMNS[title](stage, hop)));
    });
}

function buildCell(title) {
  const attributes = { "data-title": title, class: title === "Machine" ? "name" : "" };
  return html("td", attributes, html("span"), html("div", { class: "bar" }), html("small"));
}

function fillCell(cell, text, note, share) {
  const [main, bar, small] = cell.children;
  setText(main, text);
  setText(small, note);
  if (cell.className === "name") cell.title = `${text}\n${note}`;
  bar.hidden = share === undefined;
  bar.style.setProperty("--share", percent(share ?? 0));
}
