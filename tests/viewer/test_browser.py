"""The page, in Chromium, on runs of a tiny model."""

import csv
import json
import re
import shutil
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.runs import lines, traces
from tests.tiny_vision import noise
from tests.viewer import trained
from tests.viewer.made import line, make_run, run_with_images, viewing

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.integration, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewed")
    for train in (trained.train_pair, trained.train_tool_user, trained.train_diverging, trained.train_resumed):
        train(folder, tiny())
    hostile = [line(MARKUP, prompt=MARKUP, env=MARKUP), line("=1+1", prompt=MARKUP, env=MARKUP)]
    make_run(folder / "written", {"train-1": hostile}, [{"step": 1, MARKUP: 1, "signal": 0, "constructor": 2}])
    with viewing(tmp_path_factory.mktemp("cache"), folder) as url, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        yield SimpleNamespace(folder=folder, url=url, browser=browser)
        browser.close()


@contextmanager
def tab(site, url=None, **options):
    """A test also fails if the page raises, breaks its security policy, or asks another host for anything."""
    url, problems = url or site.url, []
    page = site.browser.new_page(base_url=url, viewport={"width": 1400, "height": 900}, **options)
    page.set_default_timeout(60_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda note: note.type == "error" and "net::ERR" not in note.text and problems.append(note.text))
    page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
    try:
        yield page
    finally:
        page.close()
    assert problems == []


@pytest.fixture
def page(site):
    with tab(site) as page:
        yield page


def ticked(page):
    return page.locator(".run:has(:checked) .name")


def figure(text):
    return float(text.replace("−", "-"))


def exported(page, click=None):
    with page.expect_download() as download:
        (click or page.get_by_role("link", name="Export CSV").click)()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def listed(page):
    """The file and line of each row."""
    links = page.locator(".said a").evaluate_all("all => all.map(link => link.hash)")
    return [re.search(r"file=.*?&line=\d+", link)[0] for link in links]


def test_curves_overlay_the_runs_and_lead_to_a_steps_rollouts(site, page):
    page.goto("/#/curves?runs=first&runs=second")
    chart = page.locator('[data-metric="reward/letters"]')
    expect(chart.locator("path.line")).to_have_count(2)
    for key in ("eval/forks/reward", "entropy", "mismatch_kl", "staleness/max", "time/training"):
        expect(page.locator(f'[data-metric="{key}"] path.line')).to_have_count(2)
    page.get_by_role("checkbox", name="second").uncheck()
    expect(chart.locator("path.line")).to_have_count(1)

    rewards = [row["reward/letters"] for row in lines(site.folder / "first/metrics.jsonl")[1:]]
    heights = [float(point.split(",")[1]) for point in chart.locator("path.line").get_attribute("d").split("L")]
    drawn = [(max(heights) - height) / (max(heights) - min(heights)) for height in heights]
    assert drawn == pytest.approx([(reward - min(rewards)) / (max(rewards) - min(rewards)) for reward in rewards])

    right = {"x": chart.locator(".plot").bounding_box()["width"] - 15, "y": 50}
    chart.locator(".plot").hover(position=right)
    assert float(chart.locator(".tip b").inner_text()) == pytest.approx(rewards[-1], rel=0.01, abs=1e-3)
    chart.locator(".plot").click(position=right)
    expect(page.locator("td.step")).to_have_text(["4train"] * 8)


def test_settings_that_differ_come_first_and_an_evaluation_shows_its_results(site, page):
    page.goto("/#/curves?runs=first&runs=second&runs=scored&metric=loss")
    reward = json.loads((site.folder / "scored/results.json").read_text())["forks"]["reward"]
    assert float(page.locator(".results tbody b").first.inner_text()) == pytest.approx(reward, rel=0.01, abs=1e-3)
    page.get_by_role("checkbox", name="scored").uncheck()
    page.get_by_role("link", name="Settings").click()
    expect(page.locator(".differing tbody th")).to_have_text(["output_dir", "optimizer.lr"])
    expect(page.locator(".differing tbody tr").last.locator("td")).to_have_text(["0.003", "0.001"])


def test_filters_narrow_the_rollouts_and_outlast_a_reload(site, page):
    page.goto("/#/rollouts?run=first")
    saved = traces(site.folder / "first", "*.jsonl")
    expect(page.locator(".total")).to_have_text(f"{len(saved)} rollouts")
    page.get_by_label("Text", exact=True).fill("task 3")
    page.get_by_label("Reward from").fill("0.1")
    wanted = [each for each in saved if each["task"]["prompt"] == "Task 3" and each["reward"] >= 0.1]
    assert 1 < len(wanted) <= 8
    expect(page.locator(".total")).to_have_text(f"{len(wanted)} rollouts")
    page.wait_for_url("**reward_min=0.1*")
    page.reload()
    expect(page.locator(".said small")).to_have_text(["Task 3"] * len(wanted))
    page.get_by_label("Split").select_option("eval")
    expect(page.get_by_text("No rollouts")).to_be_visible()


def test_a_group_stands_side_by_side_with_its_advantages(site, page):
    page.goto("/#/rollouts?run=first")
    page.locator("td.group a").first.click()
    group = [each for each in traces(site.folder / "first") if (each["step"], each["group"]) == (4, 0)]
    expect(page.locator(".reply footer")).to_have_count(4)
    shown = [float(text.replace("−", "-")) for text in page.locator(".reply .advantage").all_inner_texts()]
    assert any(shown)
    assert shown == pytest.approx(sorted((each["advantage"] for each in group), reverse=True), rel=0.01, abs=1e-3)
    first, second = (page.locator(".reply").nth(index).bounding_box() for index in (0, 1))
    assert first["y"] == second["y"] and first["x"] < second["x"]

    page.get_by_role("link", name="This task across training").click()
    steps = sorted({each["step"] for each in traces(site.folder / "first") if each["task_id"] == group[0]["task_id"]})
    assert len(steps) > 1
    expect(page.locator(".moment h2 a")).to_have_text([f"Step {step}" for step in steps])


def test_a_forked_trace_shows_its_branches_its_call_and_its_tokens(site, page):
    saved = lines(site.folder / "first/traces/train-000001.jsonl")
    number, trace = next((number, each) for number, each in enumerate(saved, 1) if each["advantage"])
    page.goto(f"/#/trace?run=first&file=traces/train-000001.jsonl&line={number}")
    expect(page.locator(".branch")).to_have_count(2)
    expect(page.locator(".branch").first).to_contain_text("Go left.")
    expect(page.locator(".branch").last.locator(".call")).to_have_text('look_up{"word": "strop"}')
    expect(page.locator('.branch [data-role="tool"] .text')).to_have_text("A leather strap.")

    titles = page.locator(".spelling.trained .token").evaluate_all("tokens => tokens.map(token => token.title)")
    shown = [float(each.split(" = ")[1].split(",")[0]) for title in titles for each in title.split("\n")]
    sampled = [value for node in trace["nodes"] for value in node["logprobs"] if value]
    assert shown == pytest.approx(sampled, abs=1e-3)
    expect(page.locator(".given").first).to_be_hidden()
    page.get_by_text("Raw tokens").click()
    expect(page.locator(".given:visible").first).to_contain_text("<|im_start|>user")

    page.goto("/#/trace?run=first&file=traces/eval-000000.jsonl&line=1")
    expect(page.get_by_text("not trained")).to_have_count(3)
    expect(page.locator(".spelling.trained")).to_have_count(0)


def test_less_likely_tokens_are_shaded_more(page):
    page.goto("/#/trace?run=written&file=traces/train-1.jsonl&line=1")
    expect(page.locator(".spelling .token")).to_have_count(2)
    colours = page.locator(".spelling .token").evaluate_all("all => all.map(x => getComputedStyle(x).backgroundColor)")
    likelier, rarer = (float(colour.split("/")[1].rstrip(")")) for colour in colours)
    assert 0 < likelier < rarer


def test_markup_stays_text_on_every_page_and_a_formula_in_the_export(page):
    def stays_text():
        expect(page.get_by_text(MARKUP).filter(visible=True).first).to_be_visible()
        assert page.locator("main img, main script").count() == 0

    page.goto("/#/curves?runs=written")
    stays_text()
    expect(page.locator('[data-metric="constructor"] .latest')).to_have_text("2")
    page.goto("/#/rollouts?run=written")
    assert [row["reply"] for row in exported(page)] == [MARKUP, "'=1+1"]
    stays_text()
    page.locator(".said a").first.click()
    page.locator(".modes").get_by_text("Text").click()
    expect(page.locator('[data-role="assistant"] .text')).to_have_text(MARKUP)
    for name in ("Its group", "This task across training"):
        page.get_by_role("link", name=name).click()
        expect(page.locator(".reply footer")).to_have_count(2)
        stays_text()


def test_an_address_restores_the_runs_the_filter_the_smoothing_and_the_token_mode(site, page):
    def check_curves(page):
        expect(ticked(page)).to_have_text(["resumed", "second"])
        expect(page.get_by_label("Find a metric")).to_have_value("entropy")
        expect(page.get_by_label("Smoothing")).to_have_value("0.6")
        expect(page.locator(".chart path.raw")).to_have_count(2)
        return page.locator(".series").evaluate_all("all => all.map(line => line.outerHTML)")

    page.goto("/")
    page.get_by_label("Find a metric").fill("entropy")
    page.get_by_role("button", name="Only second").click()
    page.get_by_role("checkbox", name="resumed").check()
    page.get_by_label("Smoothing").fill("0.6")
    drawn, curves = check_curves(page), page.url
    page.get_by_role("link", name="Rollouts", exact=True).click()
    page.wait_for_url("**/rollouts?run=resumed*")
    page.locator(".said a").first.click()
    page.get_by_text("Raw tokens").click()
    page.get_by_role("link", name="Its group").click()
    page.wait_for_url("**/group?*")

    with tab(site) as bookmark:
        bookmark.goto(page.url)
        expect(bookmark.locator(".given:visible").first).to_contain_text("<|im_start|>user")
        bookmark.get_by_role("link", name="Curves").click()
        assert check_curves(bookmark) == drawn
    page.evaluate("history.go(-3)")
    page.wait_for_url(curves)
    assert check_curves(page) == drawn
    page.reload()
    assert check_curves(page) == drawn


def returns_to(page, link):
    """Open a rollout by a link far down the page. Back, and then a reload, put that link where it was."""
    link.evaluate("link => link.scrollIntoView({ block: 'center' })")
    scroll, place = page.evaluate("scrollY"), link.bounding_box()
    assert scroll > 500
    link.click()
    expect(page.get_by_role("link", name="Its group")).to_be_visible()
    for returning in (page.go_back, page.reload):
        returning()
        page.wait_for_function("scroll => scrollY === scroll", arg=scroll)
        assert link.bounding_box() == place


def test_back_and_reload_keep_the_scroll_position_of_the_list_and_of_a_group(page):
    page.set_viewport_size({"width": 500, "height": 500})
    page.goto("/#/rollouts?run=resumed")
    returns_to(page, page.locator(".said a").nth(30))

    page.goto("/#/group?run=first&file=traces/train-000001.jsonl&group=0")
    for index in range(4):  # a card loads when it comes near the screen
        page.locator(".reply").nth(index).scroll_into_view_if_needed()
        expect(page.locator(".reply").nth(index).locator("footer")).to_be_attached()
    returns_to(page, page.locator("a.scores").last)


def test_no_filter_works_unseen(site, page):
    page.goto("/#/curves?runs=first&runs=scored")
    page.get_by_label("Find a metric").fill("entropy")
    expect(page.locator(".results td b").first).to_be_visible()
    page.get_by_role("checkbox", name="first").uncheck()
    expect(page.get_by_label("Find a metric")).to_be_hidden()
    expect(page.locator(".results td b").first).to_be_visible()

    saved = traces(site.folder / "first", "*.jsonl")
    page.goto(f"/#/rollouts?run=first&task={saved[0]['task_id']}")
    page.get_by_role("button", name=saved[0]["task_id"]).click()
    expect(page.locator(".total")).to_have_text(f"{len(saved)} rollouts")


def test_a_loss_that_is_not_finite_shows_on_the_card_and_the_chart(site, page):
    assert [row["step"] for row in lines(site.folder / "diverged/metrics.jsonl") if row["loss"] is None] == [3, 5]
    page.goto("/#/curves?runs=diverged")
    expect(page.locator(".run-card")).to_contain_text("not finite in 2 steps")
    chart = page.locator('[data-metric="loss"]')
    expect(chart.locator(".latest")).to_have_text("not finite")
    expect(chart.locator(".non-finite")).to_be_visible()
    assert chart.locator("path.line").get_attribute("d").count("M") == 2  # steps 1 to 2, and step 4


def test_text_copied_from_a_row_or_a_reply_finds_it(site, page):
    page.goto("/#/rollouts?run=tools&split=eval")
    expect(page.locator(".total")).to_have_text("4 rollouts")
    copied = page.locator(".said small").first.inner_text()
    assert copied == "Define word 0, please."
    page.get_by_label("Text", exact=True).fill(copied)
    expect(page.locator(".said small")).to_have_text([copied] * 2)

    page.locator(".said a").first.click()
    expect(page.locator(".call")).to_have_text('look_up{"word": "strop"}')
    expect(page.locator('[data-role="tool"] .text')).to_have_text("A leather strap.")
    page.locator(".spelling").last.select_text()
    assert page.evaluate("getSelection().toString()").startswith("A\nstrap")


def test_a_reward_typed_as_it_is_shown_finds_its_rows(site, page):
    rewards = [each["reward"] for each in traces(site.folder / "resumed", "*.jsonl")]
    page.goto("/#/rollouts?run=resumed")
    for shown in ("−0.333", "−0.396", "0.063"):  # rounded up, down, and up from a tie
        wanted = sum(abs(Decimal(reward) - Decimal(shown.replace("−", "-"))) <= Decimal("0.0005") for reward in rewards)
        assert 1 < wanted <= 50
        page.get_by_label("Reward from").fill(shown)
        page.get_by_label("Reward to").fill(shown)
        expect(page.locator("td.reward")).to_have_text([shown] * wanted)


def test_export_holds_the_whole_prompt_and_uses_the_filters_just_typed(page):
    page.goto("/#/rollouts?run=tools")
    expect(page.locator(".total")).to_have_text("8 rollouts")
    type_and_export = """box => {
        box.value = "train";
        box.dispatchEvent(new Event("change"));
        document.querySelector("a[download]").click();
    }"""
    rows = exported(page, lambda: page.get_by_label("Split").evaluate(type_and_export))
    assert [row["split"] for row in rows] == ["train"] * 4
    for row in rows:
        assert re.fullmatch(rf"system: {trained.SYSTEM}\n\nuser: Define word \d,\n  please.", row["prompt"])
        assert row["answer"] == trained.LARGE_ANSWER


def test_a_failed_rollout_shows_its_error_without_scrolling(page):
    page.goto("/#/rollouts?run=tools&status=failed")
    expect(page.locator("tbody tr").first.get_by_text(trained.ERROR)).to_be_visible()
    page.locator("td.group a").first.click()
    expect(page.locator(".reply footer")).to_be_attached()
    assert page.locator(".reply .body").evaluate("body => body.scrollHeight > body.clientHeight")
    expect(page.get_by_text(trained.ERROR)).to_be_in_viewport(ratio=1)
    page.locator("a.scores").click()
    expect(page.get_by_role("link", name="Its group")).to_be_visible()
    expect(page.get_by_text(trained.ERROR)).to_be_in_viewport(ratio=1)


def test_a_click_near_an_evaluation_opens_it_and_a_chart_keeps_its_environment(page):
    page.goto("/#/curves?runs=resumed")
    chart = page.locator('[data-metric="Reward"]')
    expect(chart.locator(".legend")).to_contain_text(re.compile("training.*eval team/thirds.*eval sixteenths"))
    points = chart.locator(".dashed").first.locator("circle")
    expect(points).to_have_count(4)
    (start, _), (x, y) = centre(points.first), centre(points.nth(1))
    page.mouse.click(x - 0.6 * (x - start) / 4, y)  # nearer to step 3, which has only a training point
    expect(page.locator("td.step")).to_have_text(["4eval"] * 2)
    expect(page.locator("td.group small")).to_have_text(["team/thirds"] * 2)

    page.go_back()
    page.locator('[data-metric="env/sixteenths/reward"] .plot').click()
    expect(page.get_by_label("Environment")).to_have_value("sixteenths")
    expect(page.get_by_label("Split")).to_have_value("train")


def test_a_chart_gives_its_values_by_keyboard_and_by_touch(site):
    entropy = {row["step"]: row.get("entropy") for row in lines(site.folder / "second/metrics.jsonl")}
    with tab(site, has_touch=True) as page:
        page.goto("/#/curves?runs=first&runs=second&metric=entropy")
        expect(page.locator(".chart .legend > span")).to_contain_text(["first", "second"])
        page.get_by_label("Smoothing").focus()
        for key in ("Tab", "ArrowLeft", "ArrowDown"):
            page.keyboard.press(key)
        expect(page.locator(".tip strong")).to_have_text("Step 3")
        assert figure(page.locator(".tip .active b").inner_text()) == pytest.approx(entropy[3], abs=0.005)
        page.keyboard.press("Enter")
        page.wait_for_url("**/rollouts?run=second&split=train&step_min=3&step_max=3*")

        page.go_back()
        expect(page.locator("path.line")).to_have_count(2)
        page.locator(".plot").tap(position={"x": 53, "y": 60})
        expect(page.locator(".tip")).to_be_visible()
        assert figure(page.locator(".tip b").last.inner_text()) == pytest.approx(entropy[1], abs=0.005)
        page.locator(".plot").tap(position={"x": 53, "y": 60})
        expect(page.locator("td.step")).to_have_text(["1train"] * 8)


def test_scores_are_not_compared_across_a_resume_with_other_tasks(site, page):
    rows = {row["step"]: row for row in lines(site.folder / "resumed/metrics.jsonl")}
    assert rows[5].get("changed") == 1
    page.goto("/#/curves?runs=resumed")
    expect(page.locator(".run-card")).to_contain_text("changed at step 5")
    for label, key, first in (("training reward", "reward", 5), ("eval sixteenths", "eval/sixteenths/reward", 6)):
        shown = page.locator(".stat", has_text=label).locator("dd").inner_text().split(" → ")
        assert list(map(figure, shown)) == pytest.approx([rows[first][key], rows[8][key]], abs=1e-3)
    chart = page.locator('[data-metric="reward"]')
    expect(chart.locator("line.change")).to_have_count(1)
    _, before, after = chart.locator("path.line").get_attribute("d").split("M")
    assert (before.count(","), after.count(",")) == (4, 4)
    assert after.startswith(chart.locator("line.change").get_attribute("x1"))
    expect(page.locator('[data-metric="changed"]')).to_have_count(0)


def test_supervised_time_counts_as_training(page):
    page.goto("/#/curves?runs=tuned")
    expect(page.locator(".time .legend")).to_have_text("training 100%")


def test_a_live_run_keeps_the_focus_and_its_pages_of_rows(site, page, tiny):
    with trained.live_run(site.folder, tiny()) as take_step, tab(site) as rows:
        take_step()
        take_step()
        page.goto("/#/curves?runs=live")
        rows.goto("/#/rollouts?run=live")
        expect(page.locator(".run-card")).to_contain_text("step 2 of 5")
        expect(rows.locator(".run[aria-current]")).to_contain_text("step 2")
        rows.reload()
        expect(rows.locator(".total")).to_have_text("64 rollouts")
        first_page = listed(rows)
        expect(page.locator('.warning[data-kind="no_signal"]')).to_have_count(0)

        chart = page.locator('[data-metric="entropy"]')
        chart.locator(".plot").press("Home")
        rows.get_by_role("link", name="Settings").focus()
        take_step()
        expect(page.locator('.warning[data-kind="no_signal"]')).to_contain_text("rollout.group_size")
        expect(chart.locator(".plot")).to_be_focused()
        expect(chart.locator(".tip strong")).to_have_text("Step 1")
        assert chart.locator("path.line").get_attribute("d").count(",") == 3
        expect(rows.get_by_role("button", name="Show new rollouts")).to_be_visible()
        expect(rows.get_by_role("link", name="Settings")).to_be_focused()

        rows.get_by_role("button", name="Next").click()
        expect(rows.locator("tbody tr")).to_have_count(14)
        second_page = listed(rows)
        assert len({*first_page, *second_page}) == 64
        page.get_by_role("checkbox", name="live").focus()
        take_step()
        expect(page.locator(".run-card")).to_contain_text("step 4 of 5")
        expect(page.get_by_role("checkbox", name="live")).to_be_focused()
        page.goto(rows.url)
        expect(page.locator("tbody tr")).to_have_count(14)
        assert listed(page) == second_page
        page.get_by_role("button", name="Show new rollouts").click()
        expect(page.locator(".total")).to_have_text("128 rollouts")


def test_many_long_names_are_told_apart_and_an_outage_passes(site, tmp_path):
    names = [f"qwen3-4b-instruct-dapo-math-long-context-lr-{number}e-6-bf16-final" for number in range(10, 20)]
    for name in names:
        shutil.copytree(site.folder / "diverged", tmp_path / "sweep" / name, ignore=shutil.ignore_patterns("*.safe*"))
    with ExitStack() as running, tab(site, running.enter_context(viewing(tmp_path, tmp_path / "sweep"))) as page:
        page.goto("/#/curves?metric=entropy")
        for name in names[8:]:
            page.get_by_role("checkbox", name=name).check()
        expect(page.locator(".series")).to_have_count(10)
        assert len(set(page.locator(".series").evaluate_all("all => all.map(x => getComputedStyle(x).color)"))) == 10
        expect(page.locator(".chart .legend > span")).to_contain_text([f"…lr-{n}e-6-…" for n in range(10, 20)])
        expect(ticked(page)).to_have_text(names)
        fits = "all => all.every(name => name.scrollWidth <= name.clientWidth)"
        assert page.locator(".name, .run-name > span").evaluate_all(fits)

        page.get_by_role("link", name="Rollouts", exact=True).click()
        expect(page.locator(".total")).to_have_text("40 rollouts")
        running.close()
        page.get_by_label("Step from").fill("5")
        expect(page.get_by_text("This cannot be shown")).to_be_visible()
        expect(page.get_by_text("Not connected")).to_be_visible()
        with viewing(tmp_path, tmp_path / "sweep", port=urlsplit(page.url).port):
            expect(page.locator(".total")).to_have_text("8 rollouts")
            expect(page.get_by_text("Not connected")).to_be_hidden()
            expect(page.get_by_label("Step from")).to_be_focused()


def test_no_page_is_wider_than_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    file = "run=first&file=traces/train-000001.jsonl"
    pages = {"curves": ".line", "settings": "td", "rollouts": "td", f"trace?{file}&line=1": ".fork"}
    for address, part in (pages | {f"group?{file}&group=0": ".reply footer"}).items():
        page.goto(f"/#/{address}")
        expect(page.locator(part).first).to_be_attached()
        assert page.evaluate("document.documentElement.scrollWidth") == 375, address


def test_two_folders_of_seeds_are_compared_and_a_judges_reasons_are_shown(site, tmp_path):
    def judged(task, reward):
        record = json.loads(line(f"{MARKUP} {reward}", prompt=f"Task {task}", reward=reward, split="eval"))
        return json.dumps(record | {"rewards": {"judge": reward}, "info": {"judge": {"reasons": MARKUP}}}) + "\n"

    for side, rewards in {"a": [0, 0, 1, 1], "b": [1, 1, 0, 1]}.items():
        for seed in "12":
            make_run(tmp_path / "runs" / side / seed, {"eval-000001": [judged(*each) for each in enumerate(rewards)]})
    with viewing(tmp_path, tmp_path / "runs") as url, tab(site, url) as page:
        page.goto("/#/compare")
        expect(page.locator(".comparison .stats")).to_contain_text(re.compile(r"\+0.250.*−1.27\d to \+1.77\d.*2 and 2"))
        expect(page.locator(".gained tbody tr")).to_have_count(2)
        page.get_by_role("combobox").last.select_option("a/2")
        expect(page.locator(".gained tbody tr")).to_have_count(0)
        page.get_by_role("combobox").last.select_option("b/1")
        page.locator(".lost a").last.click()
        expect(page.locator(".reply .fact")).to_have_text(f"Reasons of judge{MARKUP}")


def test_images_stand_in_order_among_the_text(site, tmp_path):
    run = run_with_images(tmp_path / "images", [noise(0, (width, 30)) for width in (40, 50, 60)])
    with viewing(tmp_path / "cache", run) as url, tab(site, url) as page:
        page.goto("/#/rollouts?run=images")
        page.locator(".said a").click()
        expect(pictures := page.locator(".message img")).to_have_count(3)
        for index, width in enumerate((40, 50, 60)):
            expect(pictures.nth(index)).to_have_js_property("naturalWidth", width)
        order = page.locator(".illustrated").evaluate_all(
            "all => all.map(text => [...text.childNodes].map(node => node.data ?? 'image'))"
        )
        assert order == [["Before", "image", "After"], ["Closer:", "image"], ["image", "And now?"]]
