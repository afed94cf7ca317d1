// Markdown as elements. No text becomes markup, no image loads, and links lead only to the web.

const MAX_NESTING = 6;
const FENCE = /^\s*(`{3,}|~{3,})/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]()#|>-])/,
    /`(?<code>[^`]{1,2000})`/,
    /\*\*(?<strong>\S.{0,2000}?)\*\*/,
    /~~(?<del>\S.{0,2000}?)~~/,
    /\*(?<em>[^\s*](?:[^*\n]{0,2000}[^\s*])?)\*/,
    /\b_(?<i>[^\s_][^_\n]{0,2000})_\b/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<href>https?:\/\/[^\s()]{1,2000})\)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function spans(text, depth = 0) {
  const nodes = [];
  let done = 0;
  for (const match of depth < MAX_NESTING ? text.matchAll(SPAN) : []) {
    const { href, ...kinds } = match.groups;
    const [kind, inner] = Object.entries(kinds).find(([, value]) => value !== undefined);
    nodes.push(text.slice(done, match.index));
    if (kind === "escaped") nodes.push(inner);
    else if (kind === "code") nodes.push(html("code", {}, inner));
    else if (href) nodes.push(html("a", { href, title: href, target: "_blank", rel: "noreferrer" }, inner));
    else nodes.push(html(kind, {}, ...spans(inner, depth + 1)));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function markdown(text, depth = 0) {
  if (depth > MAX_NESTING) return [html("p", {}, text)];
  const lines = text.split("\n");
  const nodes = [];
  let at = 0;
  const takeWhile = (goesOn) => {
    const first = at;
    do at += 1;
    while (at < lines.length && goesOn(lines[at]));
    return lines.slice(first, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, ITEM, HEADING, QUOTE].some((mark) => mark.test(line));

  while (at < lines.length) {
    const line = lines[at];
    if (!line.trim()) {
      at += 1;
    } else if (FENCE.test(line)) {
      const code = takeWhile((each) => !each.trim().startsWith(line.match(FENCE)[1])).slice(1);
      nodes.push(html("pre", {}, html("code", {}, code.join("\n"))));
      at += 1;
    } else if (HEADING.test(line) || RULE.test(line)) {
      const [, marks, title] = line.match(HEADING) ?? [];
      nodes.push(marks ? html(`h${Math.min(marks.length + 2, 6)}`, {}, ...spans(title)) : html("hr"));
      at += 1;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(html("blockquote", {}, ...markdown(quoted.join("\n"), depth + 1)));
    } else if (ITEM.test(line)) {
      const isNumbered = (each) => /\d/.test(each.match(ITEM)?.[2] ?? "");
      const goesOn = (each) => /^(\s|$)/.test(each) || (ITEM.test(each) && isNumbered(each) === isNumbered(line));
      nodes.push(list(takeWhile(goesOn), isNumbered(line), depth));
    } else if (startsTable()) {
      nodes.push(table(takeWhile((each) => each.includes("|"))));
    } else {
      const paragraph = takeWhile((each) => each.trim() && !startsBlock(each) && !startsTable());
      nodes.push(html("p", {}, ...spans(paragraph.join("\n"))));
    }
  }
  return nodes;
}

function list(lines, isNumbered, depth) {
  const [first, indent, mark] = lines[0].match(ITEM);
  const items = [];
  for (const line of lines) {
    const item = line.match(ITEM);
    if (item && item[1].length <= indent.length) items.push([line.slice(item[0].length)]);
    else items.at(-1).push(line.replace(new RegExp(`^ {0,${first.length}}`), ""));
  }
  const entries = items.map((item) => html("li", {}, ...markdown(item.join("\n"), depth + 1)));
  return isNumbered ? html("ol", { start: parseInt(mark, 10) }, ...entries) : html("ul", {}, ...entries);
}

function table([head, , ...rows]) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return html("tr", {}, ...cells.map((cell) => html(tag, {}, ...spans(cell.trim()))));
  };
  return html("table", {}, row(head, "th"), ...rows.map((line) => row(line, "td")));
}
