// JSON handled as text. JSON.parse rounds 64-bit integers and moves members with numeric names, and an editor
// that did either would change values that nobody touched.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s{}[\],:"]+/g;
const MAX_INDENT = 64;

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
  const parts = children(json);
  const at = parts.findIndex((part, index) => index % 2 === 0 && JSON.parse(part) === name);
  return at < 0 ? undefined : parts[at + 1];
}

/**
 * Lays valid JSON out over several lines, changing nothing but white space.
 * @param {string} json
 */
export function indent(json) {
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
