"""The page's Markdown, run in the browser."""

import json
import random

CASES = {
    "a **b *c*** _d_ ~~e~~": "<p>a <strong>b <em>c</em></strong> <em>d</em> <del>e</del></p>",
    "***a*** **b:** c": "<p><em><strong>a</strong></em> <strong>b:</strong> c</p>",
    r"snake_case_name 2*3*4 a * b \*c\* \(x\) **cut": r"<p>snake_case_name 2*3*4 a * b *c* \(x\) **cut</p>",
    "`*a*` ``b`c`` `open": "<p><code>*a*</code> <code>b`c</code> `open</p>",
    "# A\r\nb\r\nc\r\n\r\n---": "<h3>A</h3><p>b<br>c</p><hr>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "3. a\n   - b\n\n4. c\n\nd": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>",
    "- a\n  ```\n  # b\n  ```": "<ul><li><p>a</p><div><pre><code># b</code></pre></div></li></ul>",
    "````\n```\n<b>cut": "<div><pre><code>```\n&lt;b&gt;cut</code></pre></div>",
    "```py\nif x: # y\n```": "<div><pre><code><span>if</span> x: <span># y</span></code></pre></div>",
    "|a|b|\n|-|-:|\n|c\\|d|e|": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td>c|d</td><td>e</td></tr></tbody></table></div>",
    "[*a*](http://b.test/c_(d)) (http://e.test/f).": '<p><a href="http://b.test/c_(d)"><em>a</em></a> '
    '(<a href="http://e.test/f">http://e.test/f</a>).</p>',
    "[a](javascript:f()) [b](data:text/html,c) [d](/api)": "<p>[a](javascript:f()) [b](data:text/html,c) [d](/api)</p>",
    "<iframe src=x> &amp;": "<p>&lt;iframe src=x&gt; &amp;amp;</p>",
}


def drawn(page, texts):
    """The HTML that is left once each text has been drawn over the one before, with no attribute but `href`."""
    return page.evaluate(
        """Promise.all([import("./ui/page/dom.js"), import("./ui/page/markdown.js")]).then(([{render}, {markdown}]) => {
            const box = document.createElement("div");
            return %s.map((text) => {
                render(box, markdown(text));
                const copy = box.firstChild.cloneNode(true);
                for (const header of copy.querySelectorAll("header")) header.remove();
                for (const each of copy.querySelectorAll("*"))
                    for (const name of each.getAttributeNames()) if (name !== "href") each.removeAttribute(name);
                return copy.innerHTML;
            });
        })""".replace("%s", json.dumps(list(texts)))
    )


def test_markdown_as_models_write_it(page, server):
    page.open(f"{server.url}/ui")

    assert dict(zip(CASES, drawn(page, CASES), strict=True)) == CASES


def test_any_text_is_drawn_and_loses_no_letter(page, server):
    marks = [*"*_`~>#|-[]()!\\ \n", "**", "\n\n", "- ", "1. ", "  ", "\n|-|\n", "ж", "ж"]
    draw = random.Random(1)
    texts = ["".join(draw.choices(marks, k=40)).replace("```", "").replace("~~~", "") for _ in range(150)]
    texts += [mark * 2000 + "ж" for mark in (">", "- ", "*a ", "[", "[a](", "` ``", "http://a(")]
    page.open(f"{server.url}/ui")

    assert [html.count("ж") for html in drawn(page, texts)] == [text.count("ж") for text in texts]
