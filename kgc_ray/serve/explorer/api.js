// The client of the HTTP API. The bearer token is kept in sessionStorage, and never in a URL.

const MAX_ATTEMPTS = 5; // per request, while the server answers 503
const RETRY_DELAY_MS = 1000;
const FIELD_LABELS = new Map([
  ["id", "The entity"],
  ["head", "The entity"],
  ["tail", "The entity"],
  ["name", "The name"],
  ["description", "The description"],
  ["relation", "The relation"],
  ["time", "The time"],
  ["q", "The search text"],
]);
// Each pattern matches the server's message about a field, and its text follows the field's label.
const PROBLEM_TEXTS = [
  [/at least 1 character|Field required/, () => "is missing."],
  [/at most (\d+) characters/, (limit) => `is too long. Use at most ${Number(limit).toLocaleString("en")} characters.`],
  [/^No \w+ has the id or name (.*)\. The nearest/, (text) => `${text} is not in this graph.`],
  [/^The \w+ name (.*) is ambiguous/, (text) => `${text} is ambiguous.`],
  [/^(.*) is not a date/, (text) => `${text} is not a valid date.`],
  [/^(.*) is not a step/, (text) => `${text} is not a valid step.`],
];

export const storeToken = (token) => sessionStorage.setItem("token", token);
export const hasToken = () => sessionStorage.getItem("token") !== null;
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Converts the `detail` of a 422, which starts with a field's path, to a sentence.
function formatValidationError(detail) {
  const lastProblem = detail.split(/; (?=(?:body|query)[.:])/).at(-1);
  const [, path, message] = lastProblem.match(/^([\w.[\]-]+): (.*)/) ?? [];
  if (!path) return detail;
  const label = FIELD_LABELS.get(path.split(".").findLast((field) => FIELD_LABELS.has(field))) ?? "A value";
  for (const [pattern, formatText] of PROBLEM_TEXTS) {
    const match = message.match(pattern);
    if (match) return `${label} ${formatText(match[1])}`;
  }
  return message;
}

async function sendRequest(path, options = {}, attempt = 1) {
  const headers = { "Content-Type": "application/json" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem("token")}`;
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 503 && attempt < MAX_ATTEMPTS) {
    await sleep(RETRY_DELAY_MS);
    return sendRequest(path, options, attempt + 1);
  }
  const body = await response.json().catch(() => ({}));
  const detail = body.detail ?? `The server is busy or restarting (${status}).`;
  throw Object.assign(new Error(status === 422 ? formatValidationError(detail) : detail), { status, body });
}

// Parameters that are undefined or null are left out.
export async function getJson(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  return (await sendRequest(`${path}?${query}`)).json();
}

export const postJson = async (path, body) =>
  (await sendRequest(path, { method: "POST", body: JSON.stringify(body) })).json();
export const getBlob = async (path) => (await sendRequest(path)).blob();
