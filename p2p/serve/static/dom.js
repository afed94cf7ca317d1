// Elements and numbers. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const maker = (namespace) => (tag, attributes = {}, ...children) => {
  const element = setAttributes(document.createElementNS(namespace, tag), attributes);
  element.append(...children);
  return element;
};
const html = maker(document.body.namespaceURI);
const svg = maker(byId("diagram").namespaceURI);

// Text that stays the same is left alone, so that it can be selected and copied.
function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const figure = known((value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : value < 100 ? 1 : 0 }),
);
const percent = known((share) => `${Math.round(100 * share)}%`);
const duration = known((s) => (s < 1 ? `${figure(1000 * s)} ms` : `${figure(s)} s`));

function scaled(value, base, units) {
  const power = Math.min(Math.floor(Math.log(Math.max(value, 1)) / Math.log(base)), units.length - 1);
  return `${figure(value / base ** power)} ${units[power]}`;
}
const size = known((bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]));
const bitRate = known((bytes) => scaled(8 * bytes, 1000, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s"]));

const layerRange = ({ first_layer: first, last_layer: last }) =>
  first === last ? `${first}` : `${first}–${last}`;
