// Loads the page's modules, and shows every error on the page, a failure to load them included.
function showError(error) {
  const box = document.getElementById("error");
  box.querySelector("span").textContent = error?.message ?? error;
  box.hidden = false;
  box.scrollIntoView({ block: "nearest" });
}

addEventListener("error", (event) => showError(event));
addEventListener("unhandledrejection", (event) => showError(event.reason));
import("./page.js").catch((error) => {
  document.getElementById("progress").textContent = "The model did not load.";
  throw new Error(`${error.message ?? error} (Build and serve this page with “make web”.)`, { cause: error });
});
