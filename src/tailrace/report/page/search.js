// Where responses come from: the server, or else the excerpt that this file holds, by the same rules as in search.py.

async function ask(route, parameters) {
  const stopped = () => Promise.reject(new Error("The server has stopped."));
  const response = await fetch(`${route}?${new URLSearchParams(parameters)}`).catch(stopped);
  if (!response.ok) throw new Error(await response.text());
  return response.json().catch(stopped);
}

// Returns a `Found` of search.py, for the run at `place`.
async function search(place, query) {
  for (const [name, value] of Object.entries(query)) {
    if (QUERY[name].test(value)) continue;
    throw new Error(name === "steps" ? "Give one step, or a range such as 100-200." : `The address cannot have ${name}=${value}.`);
  }
  return live ? ask(`responses/${place}`, query) : searchExcerpt(excerptOf(place, query), query);
}

const excerptOf = (place, query) => data.excerpts[place][query.split ?? "train"];

function stepRange(steps = "", newest) {
  if (steps === "newest") return [newest, newest];
  const [first, last = first] = steps.split("-");
  return [Number(first), Number(last || newest)];
}

function sortValue(hit, key) {
  const [response] = hit.responses;
  if (!key.startsWith("extras.")) return key === "step" ? hit.step : response[key];
  const name = key.slice("extras.".length);
  return Object.hasOwn(response.extras, name) ? response.extras[name] : null;
}

function searchExcerpt({ groups, thumbnails, contents }, query) {
  const [first, last] = stepRange(query.steps, contents.last_step), pattern = patternOf(query.find ?? "");
  const wanted = (group, response) =>
    group.step >= first && group.step <= last &&
    (query.prompt == null || group.row === Number(query.prompt)) &&
    (query.source == null || group.data_source === query.source) &&
    (!query.only || response[query.only]) &&
    (!query.find || (query.in === "prompts" ? group.prompt : textOf(response)).search(pattern) >= 0);
  const all = groups.flatMap((group) =>
    group.responses.filter((response) => wanted(group, response)).map((response) => ({ ...group, responses: [response] })),
  );

  const sort = query.sort ?? "-step", key = sort.replace(/^-/, ""), sign = sort === key ? 1 : -1;
  const rank = (hit) => (sortValue(hit, key) == null ? Infinity : sign * sortValue(hit, key));
  all.sort((a, b) => (rank(a) === rank(b) ? b.step - a.step : rank(a) - rank(b)));

  const steps = [...new Set(all.map((hit) => hit.step))].sort((a, b) => a - b), columns = evenly(steps, data.limits.columns);
  const start = (Number(query.page ?? 1) - 1) * data.limits.page;
  const hits = query.prompt == null ? all.slice(start, start + data.limits.page) : all.filter((hit) => columns.includes(hit.step));
  return { total: all.length, steps: steps.length, hits, thumbnails, contents, complete: true };
}

function evenly(steps, most) {
  if (steps.length <= most) return steps;
  return Array.from({ length: most }, (_, place) => steps[Math.floor((place * (steps.length - 1)) / (most - 1))]);
}
