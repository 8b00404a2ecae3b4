"use strict";
// Everything enters the page through `make`, as text nodes, or through `label`, escaped for the charts' own markup.

const byId = (id) => document.getElementById(id);

// Children that are false, null or undefined are left out.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child !== false && child != null));
  return element;
}

// Leaves an element alone if nothing in it would change, so that what the reader has selected there stays.
function fill(element, children) {
  const present = element.childNodes;
  const same = present.length === children.length && children.every((child, place) => child.isEqualNode(present[place]));
  if (!same) element.replaceChildren(...children);
}

function fillChoices(id, choices, chosen) {
  fill(byId(id), choices.map(([value, text]) => make("option", { value }, text)));
  byId(id).value = chosen;
}

const lastKeys = new Map();

// Tells whether `key` differs from the one that was last given under this name.
function changed(name, ...key) {
  const differs = lastKeys.get(name) !== JSON.stringify(key);
  lastKeys.set(name, JSON.stringify(key));
  return differs;
}

const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const whole = (number) => number.toLocaleString("en");
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

const MOST_DIGITS = 9; // beyond which a difference is only rounding

// Returns a function that prints these numbers with the fewest digits that tell them apart, and from whole numbers.
function figuresFor(values) {
  const rounded = (value, digits) => Number(value.toPrecision(digits));
  const exact = [...new Set(values.filter((value) => value != null).map((value) => rounded(value, MOST_DIGITS)))];
  const fractions = exact.filter((value) => !Number.isInteger(value));
  let digits = 3;
  for (; digits < MOST_DIGITS; digits++) {
    const shown = new Set(fractions.map((value) => rounded(value, digits)));
    if (shown.size === fractions.length && ![...shown].some(Number.isInteger)) break;
  }
  return (value) => {
    if (value == null) return "–";
    return Number.isInteger(value) ? whole(value) : String(rounded(value, digits));
  };
}

const figure = (value) => figuresFor([value])(value);

function duration(seconds) {
  const rounded = Math.round(seconds), padded = (number) => String(number).padStart(2, "0");
  return `${Math.floor(rounded / 3600)}:${padded(Math.floor(rounded / 60) % 60)}:${padded(rounded % 60)}`;
}

// A search is for the very characters, in either case. As in search.py, ASCII matches only ASCII: "k" is no kelvin sign.
function patternOf(wanted) {
  return new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), /^\p{ASCII}*$/u.test(wanted) ? "gi" : "giu");
}

const MOST_MARKS = 2000;

// Returns the [start, end] of each place where `wanted` is in the text.
function matchesIn(text, wanted) {
  const ranges = [];
  for (const match of wanted ? text.matchAll(patternOf(wanted)) : []) {
    if (ranges.push([match.index, match.index + match[0].length]) === MOST_MARKS) break;
  }
  return ranges;
}

// Returns the text from `start` to `end` as nodes, with those of its parts marked that are in `ranges`.
function markedPart(text, ranges, start, end) {
  const nodes = [];
  for (const [from, to] of ranges.filter(([from, to]) => from < end && to > start)) {
    const first = Math.max(from, start), last = Math.min(to, end);
    nodes.push(text.slice(start, first), make("mark", {}, text.slice(first, last)));
    start = last;
  }
  return [...nodes, text.slice(start, end)];
}

const marked = (text, wanted) => markedPart(text, matchesIn(text, wanted), 0, text.length);

// A line's worth of the text, from just before the first match.
function snippet(text, wanted) {
  const first = wanted ? text.search(patternOf(wanted)) : 0, start = first > 16 ? first - 12 : 0;
  const part = text.slice(start, start + 200 + wanted.length).replace(/\p{Surrogate}/gu, "");
  return marked(start ? `…${part}` : part, wanted);
}
