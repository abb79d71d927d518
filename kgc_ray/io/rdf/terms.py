"""The IRIs that have a fixed meaning when RDF is read as a graph."""

RDF, RDFS, OWL, SKOS = (
    f"http://www.w3.org/{name}#"
    for name in ("1999/02/22-rdf-syntax-ns", "2000/01/rdf-schema", "2002/07/owl", "2004/02/skos/core")
)
WIKIBASE = "http://wikiba.se/ontology#"
SHACL = "http://www.w3.org/ns/shacl#"
_SKOS_XL = "http://www.w3.org/2008/05/skos-xl#"
_FOAF = "http://xmlns.com/foaf/0.1/"
_DBPEDIA = ("http://dbpedia.org/ontology/", "http://dbpedia.org/property/")
_OBO = "http://purl.obolibrary.org/obo/"
_METADATA = (
    "http://schema.org/",
    "https://schema.org/",
    "http://purl.org/dc/terms/",
    "http://purl.org/dc/elements/1.1/",
)


def _expand_names(names: str, *namespaces: str) -> list[str]:
    return [namespace + name for name in names.split() for namespace in namespaces]


TYPE = f"{RDF}type"
SUBCLASS = f"{RDFS}subClassOf"
DEPRECATED = f"{OWL}deprecated"
ANNOTATION_PROPERTY = f"{OWL}AnnotationProperty"
OBJECT_PROPERTY = f"{OWL}ObjectProperty"
ONTOLOGY = f"{OWL}Ontology"
ABOUT = "http://schema.org/about"
LITERAL_FORM = f"{_SKOS_XL}literalForm"
REIFIED_SUBJECT = f"{RDF}subject"
SAME_AS = f"{OWL}sameAs"

# Both lists are in order of priority.
NAME_PREDICATES = [f"{SKOS}prefLabel", f"{_SKOS_XL}prefLabel", f"{RDFS}label", f"{_FOAF}name"]
NAME_PREDICATES += _expand_names("name title", *_METADATA)
DESCRIPTION_PREDICATES = [f"{SKOS}definition", f"{_OBO}IAO_0000115", f"{RDFS}comment"]
DESCRIPTION_PREDICATES += _expand_names("description", *_METADATA)

# The predicates of a node that stands for one fact, in the order head, relation, tail.
RESTRICTION_PREDICATES = _expand_names("onProperty someValuesFrom", OWL)  # the head is the restriction's subclass
NEGATIVE_ASSERTION_PREDICATES = _expand_names("sourceIndividual assertionProperty targetIndividual", OWL)

CLASS_TYPES = _expand_names("Class", RDFS, OWL)
# The keyword of the axiom that a property's type states, and of that which a statement about the property states.
AXIOM_BY_TYPE = {
    f"{OWL}{name.title()}Property": name for name in ("symmetric", "asymmetric", "transitive", "functional")
}
AXIOM_BY_PREDICATE = {f"{OWL}inverseOf": "inverse", f"{RDFS}domain": "domain", f"{RDFS}range": "range"}
PROPERTY_TYPES = [f"{RDF}Property", f"{OWL}DatatypeProperty", OBJECT_PROPERTY, ANNOTATION_PROPERTY, *AXIOM_BY_TYPE]
DEPRECATED_TYPES = _expand_names("DeprecatedClass", OWL)
# An instance of one of these describes the file or another statement.
METADATA_TYPES = [
    f"{RDF}Statement",
    f"{RDFS}Datatype",
    ONTOLOGY,
    ANNOTATION_PROPERTY,
    *_expand_names("Axiom Annotation Restriction NegativePropertyAssertion", OWL),
    *_expand_names("NodeShape PropertyShape", SHACL),
    f"{SKOS}ConceptScheme",
    *_expand_names("DatasetDescription Dataset Linkset", "http://rdfs.org/ns/void#"),
    *_expand_names("Dump Property Statement Reference TimeValue QuantityValue GlobecoordinateValue", WIKIBASE),
]
SCHEMA_PREDICATES = [
    *_expand_names("domain range subPropertyOf", RDFS),
    *_expand_names("inverseOf equivalentProperty propertyDisjointWith imports versionIRI", OWL),
]
# Annotation properties that a file may use without declaring them.
ANNOTATION_PREDICATES = [
    *_expand_names("seeAlso isDefinedBy", RDFS),
    *_expand_names("priorVersion backwardCompatibleWith incompatibleWith", OWL),
    "http://rdfs.org/ns/void#inDataset",
    *_expand_names("inScheme hasTopConcept topConceptOf", SKOS),
    *_expand_names("isPrimaryTopicOf depiction thumbnail", _FOAF),
    *_expand_names(
        "thumbnail wikiPageExternalLink wikiPageUsesTemplate wikiPageEditLink wikiPageHistoryLink", *_DBPEDIA
    ),
]
ANNOTATION_PATTERN = (
    rf"^http://www\.geneontology\.org/formats/oboInOwl#|^{_OBO}IAO_0(?:00011[1-9]|00023[1-4]|000412|100001)$"
)
# Annotations where they describe classes and properties, and facts where they describe books or films.
PROVENANCE_PREDICATES = _expand_names("source contributor creator publisher license isPartOf", *_METADATA)

# Wikibase, the software of Wikidata, states a fact with a direct predicate and repeats it with the others.
WIKIBASE_DIRECT_PATTERN = r"/prop/direct/(P\d+)$"
WIKIBASE_INDIRECT_PATTERN = (
    r"/prop/(?:(?:statement|qualifier|reference)/(?:[\w-]+/)?|direct-normalized/|novalue/)?P\d+$"
)
WIKIBASE_METADATA_PATTERN = r"/Special:EntityData/|/entity/P\d+$|/entity/statement/"
WIKIBASE_ENTITY_PATTERN = r"/entity/[^/]+$"
SKOLEM_PATTERN = r"/\.well-known/genid/"  # an IRI in place of a blank node, such as Wikidata's "unknown value"
PAGE_REVISION_PATTERN = r"[?&]oldid=\d+"  # the revision of a wiki page that DBpedia extracted a resource from
