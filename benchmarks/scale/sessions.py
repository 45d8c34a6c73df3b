"""Times each stage of a default sessions fit on synthetic data of Amazon M2's size, with imported intentions."""

from stages import create_parser, ensure_dataset, instrument_functions, print_report, time_stage

import whynext

parser = create_parser(__doc__)
parser.add_argument("--config", help="a file of settings")
options = parser.parse_args()
data_directory = ensure_dataset("sessions", options)
instrument_functions(
    {
        "whynext.pipelines.sessions.fit.read_sessions_tables": "Reading",
        "whynext.pipelines.sessions.fit._build_dataset": "Reading",
        "whynext.intentions.dataset.SessionDataset.embed_items": "Embedding the catalogue",
        "whynext.pipelines.sessions.fit.fit_intentions": "Cleaning and matching intentions",
        "whynext.intentions.builder.select_serves_edges": "Scoring edges",
        "whynext.intentions.builder.score_relations": "Scoring edges",
        "whynext.intentions.builder.fit_predictor": "Linking sessions",
        "whynext.intentions.linking.link_sessions": "Linking sessions",
        "whynext.intentions.item_graph._build_meta_path": "Item graph",
        "whynext.intentions.item_graph.ItemGraph.build_sources": "Item graph",
        "whynext.models.training.sequential.train_model": "Training RIGRec",
        "whynext.pipelines.sessions.train.build_session_tables": "Counting signals",
        "whynext.pipelines.sessions.train._build_feature_store": "Index",
        "whynext.ranking.dataset.RankingDataset.concatenate": "Gathering signals",
        "whynext.pipelines.sessions.train.fit_reranker": "Training the ranker",
    }
)
with time_stage("The rest"):
    input_paths = data_directory / "events.parquet", data_directory / "items.parquet"
    model = whynext.fit_sessions(*input_paths, intentions=data_directory / "intentions.jsonl", config=options.config)
with time_stage("Saving"):
    model.save(data_directory / "model")
print_report()
