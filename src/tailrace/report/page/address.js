// The view is the part of the address after "#", so it can be bookmarked and sent, and Back undoes a choice.

const data = JSON.parse(byId("data").textContent);
const live = !data.excerpts;

// The parameters that choose responses, and what each may be. `search.py` has their meanings.
const QUERY = {
  split: /^(train|val)$/,
  steps: /^(newest|\d{0,12}(-\d{0,12})?)$/,
  sort: /^-?((step|reward|tokens)$|extras\.)/,
  only: /^(truncated|unscored)$/,
  source: /^/,
  find: /^.{1,1000}$/su,
  in: /^(responses|prompts)$/,
  prompt: /^\d{1,12}$/,
  page: /^[1-9]\d{0,11}$/,
};
const NO_QUERY = Object.fromEntries(Object.keys(QUERY).map((name) => [name, ""]));

const withoutBlanks = (entries) => entries.filter(([, value]) => value !== "" && value != null);
const view = () => Object.fromEntries(withoutBlanks([...new URLSearchParams(location.hash.slice(1))]));
const queryOf = (view) => Object.fromEntries(Object.entries(view).filter(([name]) => Object.hasOwn(QUERY, name)));

// Returns the present address with these changes. Any but that of `open` goes back to the top of the list.
function addressWith(changes) {
  const another = Object.keys(changes).some((name) => name === "run" || name in QUERY);
  const next = { ...view(), ...(another && { page: "", open: "" }), ...changes };
  return `#${new URLSearchParams(withoutBlanks(Object.entries(next)))}`;
}

function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(changes));
  show();
}

// The changes that put the explorer on this query and no other, in the run at `place`.
function exploring(query, place = chosenRun()) {
  const { runs } = data.overview;
  return { ...NO_QUERY, run: runs.length > 1 ? runs[place].name : "", ...query };
}

// A link to a view of the explorer, which also scrolls there.
function linkTo(changes, text, className = "") {
  const link = make("a", { href: addressWith(changes), className }, text);
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
    byId("responses").scrollIntoView();
  });
  return link;
}

function placeOfRun(name, usual) {
  const place = data.overview.runs.findIndex((run) => run.name === name);
  return place < 0 ? usual : place;
}

const chosenRun = () => placeOfRun(view().run, 0);

// Makes each of these menus set the parameter of its own name.
function bindMenus(...ids) {
  for (const id of ids) byId(id).addEventListener("change", () => go({ [id]: byId(id).value }));
}
