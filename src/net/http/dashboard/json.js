// JSON handled as text. JSON.parse rounds 64-bit integers and moves members with numeric names, and an editor
// that did either would change values that nobody touched.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s{}[\],:"]+/g;
const MAX_INDENT = 64;
/** Longer JSON is left as it is. Laid out, it has more lines than a browser can show without freezing. */
const MAX_INDENTED = 100_000;

/** @param {string} token */
const opens = (token) => token === "{" || token === "[";

/** @param {string} token */
const closes = (token) => token === "}" || token === "]";

/**
 * @param {string} text
 * @returns {unknown} undefined if the text is not JSON
 */
export function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/**
 * The source of each element of an array, or of each name and value of an object in turn.
 * @param {string} json
 */
export function children(json) {
  const found = [];
  let depth = 0;
  let start = 0;
  for (const { 0: token, index } of json.matchAll(TOKEN)) {
    if (depth === 1) start = index;
    if (opens(token)) depth += 1;
    else if (closes(token)) depth -= 1;
    if (depth === 1 && !opens(token) && token !== "," && token !== ":") {
      found.push(json.slice(start, index + token.length));
    }
  }
  return found;
}

/**
 * The source of an object's member.
 * @param {string} json
 * @param {string} name
 */
export function member(json, name) {
  return members(json).get(name);
}

/**
 * @param {string} json an object
 * @returns {Map<string, string>} the source of each member
 */
function members(json) {
  const parts = children(json);
  return new Map(parts.flatMap((part, at) => (at % 2 === 0 ? [[JSON.parse(part), parts[at + 1]]] : [])));
}

/** @param {string} json */
const isObject = (json) => json.trimStart().startsWith("{");

/** @param {string} json */
const squeeze = (json) => json.match(TOKEN)?.join("");

/**
 * The RFC 7396 merge patch that turns one value into another.
 * @param {string} from
 * @param {string} to
 * @returns {string | undefined} undefined if a member must become null, which a patch cannot say
 */
export function mergePatch(from, to) {
  if (!isObject(to)) return to;
  const [before, after] = [members(isObject(from) ? from : "{}"), members(to)];
  const changes = [...before.keys()].filter((name) => !after.has(name)).map((name) => [name, "null"]);
  for (const [name, value] of after) {
    const old = before.get(name) ?? "";
    if (squeeze(old) === squeeze(value)) continue;
    const patch = value === "null" ? undefined : mergePatch(old, value);
    if (patch === undefined) return undefined;
    changes.push([name, patch]);
  }
  return `{${changes.map(([name, patch]) => `${JSON.stringify(name)}:${patch}`).join(",")}}`;
}

/**
 * Lays valid JSON out over several lines, changing nothing but white space.
 * @param {string} json
 */
export function indent(json) {
  if (json.length > MAX_INDENTED) return json;
  let out = "";
  let depth = 0;
  let previous = "";
  for (const [token] of json.matchAll(TOKEN)) {
    if (closes(token)) depth -= 1;
    if (previous === "," || opens(previous) !== closes(token)) out += `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
    out += token === ":" ? ": " : token;
    if (opens(token)) depth += 1;
    previous = token;
  }
  return out;
}
