"""Times each stage of a prospects fit on synthetic invoices, at the size of the B2B paper's unfiltered data."""

from stages import create_parser, ensure_dataset, instrument_functions, print_report, time_stage

import whynext

parser = create_parser(__doc__)
parser.add_argument("--model", help="default: kgat")
options = parser.parse_args()
data_directory = ensure_dataset("market", options)
instrument_functions(
    {
        "whynext.pipelines.kg.fit.read_prospects_tables": "Reading",
        "whynext.pipelines.kg.dataset._preprocess_trade_tables": "Firms and spellings",
        "whynext.pipelines.kg.dataset.tokenize_item_names": "Keywords",
        "whynext.pipelines.kg.dataset.KgDataset.create_graph_builder": "Keywords",
        "whynext.pipelines.kg.train.build_kg_feature_store": "Counting signals",
        "whynext.pipelines.kg.train.train_kg_model": "Training BPR and KGAT",
        "whynext.ranking.kg_folds.FoldBuilder.build_datasets": "Gathering signals",
        "whynext.pipelines.kg.train.fit_reranker": "Training the ranker",
    }
)
with time_stage("The rest"):
    model = whynext.fit_prospects(data_directory / "invoices.csv", model=options.model)
with time_stage("Saving"):
    model.save(data_directory / "model")
print_report()
