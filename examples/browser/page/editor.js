// The script editor, which knows enough of Rhai to colour it.
import { HighlightStyle, StreamLanguage, syntaxHighlighting } from "@codemirror/language";
import { simpleMode } from "@codemirror/legacy-modes/mode/simple-mode";
import { EditorState, Prec } from "@codemirror/state";
import { EditorView, keymap } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { basicSetup } from "codemirror";

const KEYWORDS =
  /(?:as|break|catch|const|continue|do|else|export|fn|for|if|import|in|let|loop|return|switch|throw|try|while)\b/;

const rhai = simpleMode({
  start: [
    { regex: /\/\/.*/, token: "comment" },
    { regex: /"(?:[^"\\]|\\.)*"?|`[^`]*`/, token: "string" },
    { regex: /\d[\d_]*(?:\.\d+)?(?:e-?\d+)?|(?:true|false)\b/, token: "number" },
    { regex: KEYWORDS, token: "keyword" },
    { regex: /[A-Z]\w*(?=\()/, token: "className" },
    { regex: /\w+/, token: null },
  ],
  languageData: { commentTokens: { line: "//" } },
});

const colours = HighlightStyle.define([
  { tag: tags.comment, color: "var(--faint)" },
  { tag: tags.string, color: "var(--green)" },
  { tag: tags.number, color: "var(--orange)" },
  { tag: tags.keyword, color: "var(--violet)" },
  { tag: tags.className, color: "var(--blue)" },
]);

export function createEditor(parent, onRun, onEdit) {
  const extensions = [
    basicSetup,
    StreamLanguage.define(rhai),
    syntaxHighlighting(colours),
    EditorView.lineWrapping,
    EditorView.contentAttributes.of({ "aria-label": "Script" }),
    EditorView.updateListener.of(({ docChanged, state }) => docChanged && onEdit(state.doc.toString())),
    Prec.highest(keymap.of([{ key: "Mod-Enter", run: () => (onRun(), true) }])),
  ];
  const view = new EditorView({ parent });
  return {
    /** New text for the same file leaves the editor alone if it has that text already. */
    show(doc, isSameFile) {
      if (!isSameFile || doc !== view.state.doc.toString()) view.setState(EditorState.create({ doc, extensions }));
    },
  };
}
