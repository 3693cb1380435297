// Only one page of questions is in the DOM, so that rendering time does not depend on the question count.
const PAGE_SIZE = 25;
const CHANGE_LABELS = {
  improved: "Improved",
  regressed: "Regressed",
  changed: "Different answer, same score",
  unchanged: "Same answer",
};
const STRIP_LABELS = { base: "Base frames", added: "Added frames", repeated: "Repeated or emphasized frames" };
const FILTERS = [
  ["All", () => true],
  ["Answer changed", (result) => result.change !== "unchanged"],
  ...Object.entries(CHANGE_LABELS).map(([change, label]) => [label, (result) => result.change === change]),
  ["Frames changed", ({ strips, omitted_count }) => Boolean(strips.added || strips.repeated || omitted_count)],
];

const getElement = (id) => document.getElementById(id);
const { strategies, questions, images } = JSON.parse(getElement("data").textContent);

// `append` inserts a string as a text node, so user text is never parsed as markup.
function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className, dir: "auto" });
  element.append(...children.filter(Boolean));
  return element;
}

function renderFrame([timestamp, imageIndex]) {
  const caption = `${timestamp.toFixed(1)} s`;
  const figure = createElement("figure", "", createElement("figcaption", "", caption));
  if (imageIndex !== null) {
    const src = `data:image/webp;base64,${images[imageIndex]}`;
    figure.prepend(Object.assign(new Image(), { src, alt: `Frame at ${caption}` }));
  }
  return figure;
}

function renderStrips({ strips }) {
  return Object.entries(strips).map(([name, { count, frames }]) => {
    const countText = frames.length < count ? `${frames.length} of ${count} displayed` : count;
    const title = createElement("h4", "secondary", `${STRIP_LABELS[name]} (${countText})`);
    const sizeClass = frames.length > 8 ? "compact" : "";
    return createElement("section", name, title, createElement("div", `strip ${sizeClass}`, ...frames.map(renderFrame)));
  });
}

function renderAnswer(name, result) {
  const completion =
    result.completion &&
    createElement("details", "", createElement("summary", "", "Completion"), createElement("p", "", result.completion));
  return createElement(
    "section",
    "answer",
    createElement("h4", "secondary", [name, ...result.metrics].join(" · ")),
    createElement("p", result.answer === null ? "secondary" : "", result.answer ?? "No parsable answer"),
    completion,
  );
}

function listNotes(question, result) {
  const baseCount = question.results[0].strips.base?.count;
  return [
    question.frame_error && `No frames are displayed: ${question.frame_error}.`,
    !baseCount && "This results file does not record the base frames.",
    result.omitted_count && `The strategy omitted ${result.omitted_count} of the ${baseCount} base frames.`,
    result.reason,
  ].filter(Boolean);
}

function renderQuestion(question, strategyIndex) {
  const result = question.results[strategyIndex];
  const indices = strategyIndex ? [0, strategyIndex] : [0];
  const badge = strategyIndex && createElement("span", `badge ${result.change}`, CHANGE_LABELS[result.change]);
  const expected = [question.expected, question.spans].filter(Boolean).join(" · ");
  return createElement(
    "article",
    "",
    createElement("header", "", createElement("h3", "", question.question ?? `Question ${question.id}`), badge),
    createElement("p", "secondary", [`ID ${question.id}`, question.video, ...question.groups].join(" · ")),
    createElement("ul", "options", ...question.options.map((option) => createElement("li", "", option))),
    createElement("p", "expected", createElement("b", "", "Expected: "), expected),
    createElement("div", "answers", ...indices.map((index) => renderAnswer(strategies[index], question.results[index]))),
    createElement("div", "strips", ...indices.flatMap((index) => renderStrips(question.results[index]))),
    ...listNotes(question, result).map((note) => createElement("p", "secondary", note)),
  );
}

function getSearchText(question) {
  const { id, video, options, expected, results } = question;
  question.searchText ??= [id, video, question.question, ...options, expected, ...results.map(({ answer }) => answer)]
    .join("\n")
    .toLowerCase();
  return question.searchText;
}

function renderPage(requestedPage) {
  const strategyIndex = Number(getElement("strategy").value);
  const group = getElement("group").value;
  const query = getElement("search").value.trim().toLowerCase();
  const candidates = questions.filter(
    (question) => (!group || question.groups.includes(group)) && (!query || getSearchText(question).includes(query)),
  );
  const matchesByFilter = FILTERS.map(([, isMatch]) => candidates.filter(({ results }) => isMatch(results[strategyIndex])));
  FILTERS.forEach(([label], index) => {
    getElement("change").options[index].text = `${label} (${matchesByFilter[index].length})`;
  });

  const matches = matchesByFilter[getElement("change").selectedIndex];
  const pageCount = Math.max(1, Math.ceil(matches.length / PAGE_SIZE));
  const page = Math.min(Math.max(Math.trunc(requestedPage) || 1, 1), pageCount);
  const start = (page - 1) * PAGE_SIZE;
  const displayed = matches.slice(start, start + PAGE_SIZE);
  getElement("questions").replaceChildren(...displayed.map((question) => renderQuestion(question, strategyIndex)));
  getElement("status").textContent = matches.length
    ? `${start + 1}–${start + displayed.length} of ${matches.length}`
    : "No matching question";
  Object.assign(getElement("page"), { value: page, max: pageCount });
  getElement("previous").disabled = page === 1;
  getElement("next").disabled = page === pageCount;
  if (getElement("heading").getBoundingClientRect().top < 0) getElement("heading").scrollIntoView();
}

const getCurrentPage = () => getElement("page").valueAsNumber;
getElement("change").append(...FILTERS.map(([label], index) => new Option(label, index)));
for (const id of ["strategy", "change", "group", "search"]) getElement(id).addEventListener("input", () => renderPage(1));
getElement("page").addEventListener("change", () => renderPage(getCurrentPage()));
getElement("previous").addEventListener("click", () => renderPage(getCurrentPage() - 1));
getElement("next").addEventListener("click", () => renderPage(getCurrentPage() + 1));
renderPage(1);
