// Made-up film reviews, so that the example needs no download. A "not" turns a verdict round, which a model
// can learn only from the order of the words.
fn any_of(words) {
    words[random_int([], 0, words.len()).item()]
}

fn made_up(count) {
    let texts = [];
    let labels = [];
    for review in 0..count {
        let is_praise = any_of([true, false]);
        let is_denied = any_of([true, false, false]);
        let verdict = if is_praise {
            any_of(["wonderful", "gripping", "a delight", "moving", "superb", "funny"])
        } else {
            any_of(["dull", "awful", "a mess", "tedious", "clumsy", "forgettable"])
        };
        let opening = any_of(["", "Honestly, ", "I saw it twice.<br />", "My friend said ", "Well... "]);
        let subject = any_of(["the film", "The ACTING", "this story", "the ending"]);
        let verb = if is_denied { any_of(["was not", "is never"]) } else { any_of(["was", "is really"]) };
        texts.push(`${opening}${subject} ${verb} ${verdict}${any_of([".", "!", ", I thought."])}`);
        labels.push(if is_praise != is_denied { 1 } else { 0 });
    }
    dataset(texts, labels, #{ shuffle: true })
}
