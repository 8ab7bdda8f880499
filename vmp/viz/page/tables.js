// Search and paging, for a table that has more rows than it first shows. Its data is read when it is first seen.

function addPagers(within) {
  for (const source of within.querySelectorAll(".table > script")) {
    const rows = JSON.parse(source.textContent);
    const body = source.parentNode.querySelector("tbody");
    const size = body.rows.length;
    const pager = byId("pager").content.firstElementChild.cloneNode(true);
    const [search, count, previous, next] = pager.children;
    let found = rows;

    function turnTo(first) {
      body.replaceChildren();
      for (const cells of found.slice(first, first + size)) {
        const row = body.insertRow();
        for (const cell of cells) row.insertCell().textContent = cell;
      }
      const last = first + body.rows.length;
      count.textContent = last ? `${counted(first + 1)}–${counted(last)} of ${counted(found.length)}` : "No match";
      previous.disabled = first === 0;
      next.disabled = last === found.length;
      previous.onclick = () => turnTo(first - size);
      next.onclick = () => turnTo(last);
    }

    const searched = body.parentNode.matches(".numbers") ? (row) => row[0] : (row) => row.join(" ");
    search.addEventListener("input", () => {
      const words = search.value.toLowerCase().split(/\s+/);
      found = rows.filter((row) => words.every((word) => searched(row).toLowerCase().includes(word)));
      turnTo(0);
    });
    source.parentNode.prepend(pager);
    source.remove();
    turnTo(0);
  }
}

function counted(number) {
  return number.toLocaleString("en");
}
