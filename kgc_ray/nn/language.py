"""Language detection, to choose between an English and a multilingual encoder."""

from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.nn.entities import format_entity_texts, has_natural_language

_MAX_SAMPLED_ENTITIES = 400
_TEXTS_PER_GROUP = 10  # texts that are classified together, since one is too short
_MAX_TEXT_CHARACTERS = 200
_MAX_FOREIGN_FRACTION = 0.3  # of non-Latin letters, and of non-English groups of descriptions
_MIN_DESCRIBED_FRACTION = 0.25  # above this fraction of described entities, names are ignored
_MIN_NAME_AGREEMENT = 0.8  # fraction of the groups of names that must be in one foreign language
_LAST_LATIN_LETTER = "\u024f"


def is_english(entities: Vocabulary) -> bool:
    """Return whether an English encoder is applicable to the text of `entities`; also true if there is no text.

    Descriptions decide if there are enough. Names are often proper nouns from any country, so without descriptions
    the result is false only if most names are in the same foreign language.
    """
    if not has_natural_language(entities):
        return True
    stride = -(-len(entities) // _MAX_SAMPLED_ENTITIES)
    names, descriptions = (entities.table[column][::stride].to_pylist() for column in ("name", "description"))
    sample_text = "".join(text[:_MAX_TEXT_CHARACTERS] for text in format_entity_texts(names, descriptions))
    letters = list(filter(str.isalpha, sample_text))
    if sum(letter > _LAST_LATIN_LETTER for letter in letters) > _MAX_FOREIGN_FRACTION * len(letters):
        return False
    import py3langid

    multiword_descriptions = [text[:_MAX_TEXT_CHARACTERS] for text in descriptions if " " in text]
    has_descriptions = len(multiword_descriptions) > _MIN_DESCRIBED_FRACTION * len(names)
    texts = multiword_descriptions if has_descriptions else names
    groups = (". ".join(texts[start : start + _TEXTS_PER_GROUP]) for start in range(0, len(texts), _TEXTS_PER_GROUP))
    # Lists of English keywords are often classified as Nigerian Pidgin.
    languages = [py3langid.classify(group)[0].replace("pcm", "en") for group in groups]
    if has_descriptions:
        return languages.count("en") >= (1 - _MAX_FOREIGN_FRACTION) * len(languages)
    top_language = max(sorted(set(languages)), key=languages.count)
    return top_language in ("en", "la") or languages.count(top_language) < _MIN_NAME_AGREEMENT * len(languages)
