const table = document.querySelector("#layers");
const body = table.tBodies[0];
const rows = [...body.rows];
const headers = [...table.tHead.rows[0].cells];
const alphabet = new Intl.Collator(undefined, { numeric: true });

// A row that has no value in the column comes last in either direction.
function sortBy(header) {
  const before = header.getAttribute("aria-sort");
  const isDescending = before ? before === "ascending" : header.classList.contains("measure");
  const keys = new Map(rows.map((row) => [row, keyOf(row.cells[header.cellIndex])]));
  const compare = header.classList.contains("words") ? alphabet.compare : (a, b) => a - b;
  const known = rows.filter((row) => keys.get(row));
  known.sort((a, b) => (isDescending ? -1 : 1) * compare(keys.get(a), keys.get(b)));
  for (const each of headers) each.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  body.replaceChildren(...known, ...rows.filter((row) => !keys.get(row)));
}

function keyOf(cell) {
  return cell.dataset.value ?? cell.textContent.trim();
}

function filterBy(text) {
  for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(text.toLowerCase());
  const count = rows.filter((row) => !row.hidden).length;
  document.querySelector("#count").textContent = text ? `${count} of ${rows.length}` : "";
}

for (const header of headers) header.addEventListener("click", () => sortBy(header));
document.querySelector("#filter").addEventListener("input", (event) => filterBy(event.target.value));
