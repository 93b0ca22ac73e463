"""Starts a SageMaker spot training job with hvdtrain's image. Needs `pip install 'sagemaker<3'`.

python launch/sagemaker_estimator.py IMAGE_URI ROLE_ARN s3://BUCKET/imagenet s3://BUCKET/runs/first
"""

import argparse
from pathlib import Path

_NUMBER = r" *([0-9.]+)"
METRIC_DEFINITIONS = [
    {"Name": "train:step", "Regex": f"@train: steps@{_NUMBER}"},
    {"Name": "train:images_per_second", "Regex": f"@train:.* im/s@{_NUMBER}"},
    {"Name": "train:loss", "Regex": f"@train:.* loss@{_NUMBER}"},
    {"Name": "train:learning_rate", "Regex": f"@train:.* lr@{_NUMBER}"},
    {"Name": "validation:top1", "Regex": f"@eval:.* top1@{_NUMBER}"},
    {"Name": "validation:top5", "Regex": f"@eval:.* top5@{_NUMBER}"},
    {"Name": "validation:loss", "Regex": f"@eval:.* loss@{_NUMBER}"},
]
_HOUR = 3600


def folder(uri: str) -> str:
    """To S3 it is a prefix: without the slash, `imagenet` would also bring `imagenet-old`."""
    return uri.rstrip("/") + "/"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="the image in ECR")
    parser.add_argument("role", help="SageMaker's execution role")
    parser.add_argument("data", help="the S3 copy of what `hvdtrain prepare` wrote")
    parser.add_argument("run", help="an S3 folder for this run; giving it again resumes the run")
    parser.add_argument("--strategy", default="imagenet-104min", help="a shipped table, or a file of yours")
    parser.add_argument("--instance_type", default="ml.p3.16xlarge", help="or a current one: ml.p5.48xlarge")
    parser.add_argument("--instance_count", type=int, default=1)
    args = parser.parse_args()

    from sagemaker.estimator import Estimator

    channels = {"training": folder(args.data)}
    strategy = args.strategy
    if (table := Path(strategy)).is_file():  # a hyperparameter holds no line break, and at most 2,500 characters
        from sagemaker.s3 import S3Uploader

        channels["table"] = S3Uploader.upload(str(table), f"{folder(args.run)}table")
        strategy = f"/opt/ml/input/data/table/{table.name}"

    estimator = Estimator(
        image_uri=args.image,
        role=args.role,
        instance_type=args.instance_type,
        instance_count=args.instance_count,
        volume_size=200,
        hyperparameters={"strategy": strategy},
        metric_definitions=METRIC_DEFINITIONS,
        output_path=f"{folder(args.run)}output/",
        checkpoint_s3_uri=f"{folder(args.run)}checkpoints/",
        use_spot_instances=True,
        max_run=24 * _HOUR,
        max_wait=48 * _HOUR,
        debugger_hook_config=False,
    )
    estimator.fit(channels)


if __name__ == "__main__":
    main()
